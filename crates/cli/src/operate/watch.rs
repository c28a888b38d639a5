//! `status --watch`.

use std::{io::IsTerminal, time::Duration};

use millrace_api::Status;
use millrace_model::time;

use super::{
    client::{CallError, Client},
    show,
};
use crate::exit::{Outcome, remark, try_say};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

/// Keeps polling while the API is unreachable. As JSON, each status is one line.
pub(crate) async fn status(client: &Client, pause: Duration, json: bool) -> Outcome {
    let start = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    loop {
        let framed = |text: String| format!("{start}{:.19}Z\n{text}\n", time::rfc3339(time::now()));
        let text = match client.call::<Status>(client.get("status")).await {
            Ok(status) if json => Some(serde_json::json!(status).to_string()),
            Ok(status) => Some(framed(show::status(&status))),
            Err(CallError::Unavailable(why)) if json => {
                remark(why);
                None
            }
            Err(CallError::Unavailable(why)) => Some(framed(why)),
            Err(refused) => return Err(refused.into()),
        };
        if !text.is_none_or(try_say) {
            return Ok(());
        }
        tokio::time::sleep(pause.max(SHORTEST_PAUSE)).await;
    }
}
