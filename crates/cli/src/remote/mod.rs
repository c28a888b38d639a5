//! The commands for remote sites.

mod exchange;

use std::{path::Path, time::Duration};

use exchange::Exchange;
use millrace_api::{Status, Streams};
use millrace_mailbox::{Folder, Key};
use millrace_model::{Url, UrlKind, printable};
use millrace_sites::{Database, Mail, Report, Site};

use crate::{
    args::{ClientArgs, RejectedArgs, Remote, SiteArgs, SyncArgs},
    exit::{Failure, Outcome, remark, say, say_json},
    operate::{Client, conclude, wait},
    serve::until_signal,
};

const WATCH_EVERY: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(3);

fn database(SiteArgs { database, secrets }: &SiteArgs, may_create: bool) -> Outcome<Database> {
    let wrong = || Failure::usage("--database: write sqlite:FILE or postgres://USER:PASSWORD@HOST:PORT/DATABASE");
    let url = Url::try_from(database.clone()).map_err(|_| wrong())?;
    match database.trim().split_once(':').map(|(_, path)| path.strip_prefix("//").unwrap_or(path)) {
        _ if url.is_postgres() => Ok(Database::Postgres(url, secrets.open())),
        Some(path) if url.kind() == Some(UrlKind::Sqlite) && !may_create && !Path::new(path).exists() => {
            Err(Failure::usage(format!("there is no file {}; `millrace remote sync` creates it", printable(path))))
        }
        Some(path) if url.kind() == Some(UrlKind::Sqlite) => {
            std::path::absolute(path).map(Database::Sqlite).map_err(|_| wrong())
        }
        _ => Err(wrong()),
    }
}

fn read_key(path: &Path) -> Outcome<Key> {
    let unusable =
        |why: &dyn std::fmt::Display| Failure::usage(format!("--key: {} cannot be used: {why}", path.display()));
    let text = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
    if text.trim().is_empty() { Err(unusable(&"it is empty")) } else { Ok(Key::new(&text)) }
}

fn show(report: &Report, json: bool, is_sync: bool) -> Outcome {
    if json {
        say_json(report);
    } else {
        for note in &report.notes {
            remark(printable(note));
        }
        for stream in &report.streams {
            let done =
                format!("applied {} messages, posted {} changes; ", stream.applied_messages, stream.posted_changes);
            let state =
                if stream.is_loading { "loading".into() } else { format!("at transaction {}", stream.sequence) };
            say(format!("{}: {}{state}; {}", stream.stream, if is_sync { &done } else { "" }, stream.mailbox));
            if !is_sync && let Some(trouble) = &stream.mailbox.trouble {
                say(format!("stopped: {trouble}"));
            }
            for rejected in stream.rejected.iter().filter(|_| !is_sync) {
                say(format!("rejected {}: {}\n  {}", rejected.number, rejected.reason, rejected.said.join("\n  ")));
            }
            if is_sync && !stream.rejected.is_empty() {
                say(format!(
                    "{} rejected transactions are kept; `millrace remote status` lists them.",
                    stream.rejected.len()
                ));
            }
        }
        if report.streams.is_empty() && report.troubles.is_empty() {
            say("No message from the head office has come yet.");
        }
    }
    if report.troubles.is_empty() { Ok(()) } else { Err(Failure::no(report.troubles.join("\n"))) }
}

struct Syncing {
    database: Database,
    site: Option<Site>,
    mail: Mail,
    exchange: Option<Exchange>,
    json: bool,
}

impl Syncing {
    /// Messages already in the mailbox are applied even if the head office cannot be reached.
    async fn once(&mut self, speaks: bool) -> Outcome {
        let site = match &mut self.site {
            Some(site) => site,
            none => none.insert(Site::open(self.database.clone()).await?),
        };
        let mut transferred = Ok(());
        if let Some(exchange) = &mut self.exchange {
            exchange.destination = site.destination().map(Into::into).or(exchange.destination.take());
            transferred = exchange.run(&self.mail.folder, true).await;
            self.mail.site.clone_from(&exchange.destination);
        }
        if !(speaks || site.has_work(&self.mail).await?) {
            return transferred;
        }
        let shown = show(&site.sync(&self.mail, speaks).await?, self.json, true);
        if let Some(exchange) = self.exchange.as_mut().filter(|_| transferred.is_ok()) {
            transferred = exchange.run(&self.mail.folder, false).await;
        }
        transferred.and(shown)
    }

    async fn watch(mut self) -> Outcome {
        let mut speaks = true;
        let mut last_failure = None;
        loop {
            let failure = self.once(std::mem::take(&mut speaks)).await.err().map(|failure| failure.message);
            if failure.is_some() {
                self.site = None;
            }
            if failure != last_failure
                && let Some(message) = &failure
            {
                remark(message);
            }
            tokio::time::sleep(if failure.is_some() { RETRY } else { WATCH_EVERY }).await;
            last_failure = failure;
        }
    }
}

async fn sync(client: &ClientArgs, args: SyncArgs) -> Outcome {
    let database = database(&args.database, true)?;
    let key = args.key.as_deref().map(read_key).transpose()?;
    if args.url.is_none() && !args.mailbox.is_dir() {
        let cause = format!("the mailbox {} is no folder; bring it here, or create it", args.mailbox.display());
        return Err(Failure::usage(cause));
    }
    let head_office_client = |api| {
        Client::new(&ClientArgs {
            api,
            token: key.as_ref().map(Key::token),
            api_ca: client.api_ca.clone(),
            json: false,
        })
    };
    let exchange = args.url.map(head_office_client).transpose()?.map(|client| Exchange {
        client,
        is_copy: false,
        destination: args.site.clone(),
    });
    let mail = Mail { folder: Folder(args.mailbox), key, site: args.site, is_extract: false };
    let mut syncing = Syncing { database, site: None, mail, exchange, json: client.json };
    if args.watch { until_signal(syncing.watch()).await } else { syncing.once(true).await }
}

async fn review(RejectedArgs { numbers, site }: RejectedArgs, discard: bool, json: bool) -> Outcome {
    let chosen = |number| numbers.is_empty() || numbers.contains(&number);
    let (report, count) = Site::open(database(&site, false)?).await?.review(chosen, discard).await?;
    if count == 0 {
        return Err(Failure::no("there is no such rejected change; `millrace remote status` lists them"));
    }
    remark(format!(
        "{count} rejected transactions {}",
        if discard { "are forgotten" } else { "go with the next sync" }
    ));
    show(&report, json, false)
}

pub(crate) async fn run(client: &ClientArgs, command: Remote) -> Outcome {
    match command {
        Remote::Sync(args) => sync(client, args).await,
        Remote::Status(site) => show(&Site::open(database(&site, false)?).await?.status().await?, client.json, false),
        Remote::Retry(args) => review(args, false, client.json).await,
        Remote::Discard(args) => review(args, true, client.json).await,
    }
}

/// The mailbox stays as it is, and the site later skips what the file already has.
pub(crate) async fn extract(args: &ClientArgs, site: &str, to: &Path) -> Outcome {
    let client = Client::new(args)?;
    let destination = site.rsplit('/').next().unwrap_or(site);
    let status: Status = client.call(client.get("status")).await?;
    let streams: Vec<_> =
        status.streams.iter().filter(|stream| stream.destination == destination).map(|stream| stream.name()).collect();
    if streams.is_empty() {
        return Err(Failure::usage(format!("no stream goes to {destination:?}; `millrace status` lists them")));
    } else if to.exists() {
        return Err(Failure::usage(format!(
            "{} exists, and may hold changes that were not sent; name another file",
            to.display()
        )));
    }
    for stream in &streams {
        conclude(wait(&client, Streams { stream: Some(stream.clone()) }, None).await?, false, "")?;
    }
    let unwritable = |error: std::io::Error| Failure::could_not(format!("cannot write {}: {error}", to.display()));
    let beside = std::path::absolute(to).map_err(unwritable)?.parent().map(tempfile::tempdir_in);
    let scratch = beside.unwrap_or_else(tempfile::tempdir).map_err(unwritable)?;
    let file = scratch.path().join("site.db");
    let folder = Folder(scratch.path().join("mailbox"));
    let mut exchange = Exchange { client, is_copy: true, destination: Some(destination.into()) };
    exchange.run(&folder, true).await?;
    let mail = Mail { folder, key: None, site: exchange.destination, is_extract: true };
    let report = Site::open(Database::Sqlite(file.clone())).await?.sync(&mail, false).await?;
    let is_complete = |stream: &millrace_sites::StreamReport| !stream.is_loading && stream.mailbox.trouble.is_none();
    if report.streams.iter().filter(|stream| is_complete(stream)).count() < streams.len() {
        let resets: Vec<_> = streams.iter().map(|stream| format!("`millrace reset {stream}`")).collect();
        let trouble =
            report.troubles.first().map_or("its mailbox no longer has all of its rows", |trouble| trouble.as_str());
        return Err(Failure::no(format!(
            "{destination} cannot be extracted: {}. To start it afresh, run {} first.",
            trouble.trim_end_matches('.'),
            resets.join(" and ")
        )));
    }
    std::fs::rename(file, to).map_err(unwritable)?;
    if args.json {
        say_json(&report)
    } else {
        say(format!("extracted {destination} to {}", to.display()))
    }
    Ok(())
}
