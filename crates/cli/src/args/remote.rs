//! The commands that run at a remote site.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::SecretsArgs;

#[derive(Subcommand)]
pub(crate) enum Remote {
    /// Apply what is in the mailbox, and post the site's own changes and confirmations
    Sync(SyncArgs),
    /// Show the site's progress and its rejected changes
    Status(SiteArgs),
    /// Send rejected changes again, with the next sync
    Retry(RejectedArgs),
    /// Forget rejected changes
    Discard(RejectedArgs),
}

#[derive(Args)]
pub(crate) struct SiteArgs {
    /// sqlite:FILE or postgres://...
    #[arg(long, value_name = "URL", env = "MILLRACE_SITE_DATABASE", hide_env_values = true)]
    pub database: String,
    #[command(flatten)]
    pub secrets: SecretsArgs,
}

#[derive(Args)]
pub(crate) struct RejectedArgs {
    /// The numbers that `remote status` lists; all by default
    pub numbers: Vec<u64>,
    #[command(flatten)]
    pub site: SiteArgs,
}

#[derive(Args)]
pub(crate) struct SyncArgs {
    /// The folder of messages
    #[arg(long, value_name = "DIR")]
    pub mailbox: PathBuf,
    #[command(flatten)]
    pub database: SiteArgs,
    /// Exchange the folder's files with the head office's API at this address
    #[arg(long, value_name = "HEAD_OFFICE", requires = "key")]
    pub url: Option<String>,
    /// A file with the destination's key
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// Which destination this is, should a first mailbox hold other sites' files too
    #[arg(long, value_name = "NAME")]
    pub site: Option<String>,
    /// Keep going until stopped
    #[arg(long)]
    pub watch: bool,
}
