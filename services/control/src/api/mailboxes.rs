//! The exchange of a mailbox's files with its site, in pieces, so that a transfer can resume after an interruption.
//!
//! Under `/mailbox` a site's own token opens its own folder. Under `/v1/mailbox` an operator reads any.

use std::{path::PathBuf, sync::Arc};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{FromRequestParts, Path, Query},
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
    routing::get,
};
use millrace_config::Destination;
use millrace_connector::files_dir;
use millrace_mailbox::{Direction, Exchanged, Folder, Key, LARGEST_MESSAGE, Listed, PIECE_BYTES};
use millrace_model::Secrets;
use serde::Deserialize;

use super::{
    access::{bearer, is_same},
    reply,
};
use crate::{Control, Error, error::problem};

/// A site cannot fill the disk with more than this.
const MOST_WAITING: (usize, u64) = (10_000, 4 << 30);

/// Where mailboxes and their keys are.
#[derive(Clone)]
pub struct Mailboxes {
    pub files: PathBuf,
    pub secrets: Arc<dyn Secrets>,
}

#[derive(Deserialize)]
struct Asked {
    destination: Option<String>,
    #[serde(default)]
    from: u64,
    /// The size of the whole file.
    #[serde(default)]
    bytes: u64,
}

struct Opened {
    destination: String,
    folder: Folder,
    asked: Asked,
}

impl FromRequestParts<(Control, Mailboxes)> for Opened {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        (control, mailboxes): &(Control, Mailboxes),
    ) -> Result<Self, Response> {
        let Query(asked) = Query::<Asked>::try_from_uri(&parts.uri)
            .map_err(|why| Error::Malformed(why.body_text()).into_response())?;
        let is_operator = parts.uri.path().starts_with("/v1/");
        let token = bearer(&parts.headers);
        let opens = |(name, settings): &(String, Destination)| {
            let key = || settings.key.as_ref()?.resolve(&*mailboxes.secrets).ok();
            asked.destination.as_ref().is_none_or(|wanted| wanted == name)
                && settings.url.is_mailbox()
                && (is_operator || key().is_some_and(|key| is_same(token, &Key::new(&key).token())))
        };
        let definitions = control.store.definitions().await.map_err(|fault| Error::from(fault).into_response())?;
        let (status, why) = match &definitions.all_destinations().filter(opens).take(2).collect::<Vec<_>>()[..] {
            [(destination, settings)] => {
                let folder = Folder(files_dir(&mailboxes.files).join(settings.url.mailbox().unwrap_or_default()));
                return Ok(Self { destination: destination.clone(), folder, asked });
            }
            [] if is_operator => (404, "there is no such mailbox"),
            [] => {
                (401, "no site has this key; it may have been revoked. Give the destination's present key with --key")
            }
            _ => (400, "that fits several sites; name one with --site"),
        };
        Err(reply(problem(status, why)))
    }
}

fn checked(name: String, direction: Direction) -> Result<String, Error> {
    Some(name)
        .filter(|name| Folder::is_name(name, direction))
        .ok_or_else(|| Error::NotFound("that is no message's name".into()))
}

async fn list(Opened { destination, folder, .. }: Opened) -> Result<Json<Exchanged>, Error> {
    Ok(Json(Exchanged {
        destination,
        waiting: folder.list(Direction::ToSite, true)?,
        arriving: folder.list(Direction::ToOffice, false)?,
    }))
}

async fn read(Path(name): Path<String>, Opened { folder, asked, .. }: Opened) -> Result<Vec<u8>, Error> {
    let piece = folder.piece(&checked(name, Direction::ToSite)?, asked.from, PIECE_BYTES)?;
    piece.ok_or_else(|| Error::NotFound("the message is no longer there".into()))
}

async fn write(
    Path(name): Path<String>,
    Opened { folder, asked, .. }: Opened,
    piece: Bytes,
) -> Result<Json<u64>, Error> {
    let file = Listed { name: checked(name, Direction::ToOffice)?, bytes: asked.bytes };
    let waiting = [folder.list(Direction::ToOffice, true)?, folder.list(Direction::ToOffice, false)?].concat();
    if file.bytes > LARGEST_MESSAGE as u64 {
        return Err(Error::TooLarge(format!("a message has at most {LARGEST_MESSAGE} bytes")));
    } else if waiting.len() >= MOST_WAITING.0 || waiting.iter().map(|listed| listed.bytes).sum::<u64>() > MOST_WAITING.1
    {
        return Err(Error::NotNow("the mailbox is full; see to its stream at the head office".into()));
    }
    Ok(Json(folder.add_piece(&file, asked.from, &piece)?))
}

async fn remove(Path(name): Path<String>, Opened { folder, .. }: Opened) -> Result<StatusCode, Error> {
    Ok(folder.remove(&checked(name, Direction::ToSite)?).map(|()| StatusCode::NO_CONTENT)?)
}

pub(crate) fn routes(control: Control, mailboxes: Mailboxes) -> Router<Control> {
    Router::new()
        .route("/mailbox", get(list))
        .route("/mailbox/{name}", get(read).put(write).delete(remove))
        .route("/v1/mailbox", get(list))
        .route("/v1/mailbox/{name}", get(read))
        .with_state((control, mailboxes))
}
