//! Where `${secret:NAME}` comes from. A secret is read again for each connection.

use std::{path::PathBuf, sync::Arc};

use millrace_model::{Fault, FaultCode, Result, Secrets, Url};

use crate::args::SecretsArgs;

struct Lookup {
    folder: Option<PathBuf>,
    /// The URLs from the command line, with their passwords.
    urls: Vec<Url>,
}

impl SecretsArgs {
    pub(crate) fn open(&self) -> Arc<dyn Secrets> {
        self.open_with(Vec::new())
    }

    /// A definition that has one of `urls` without its password gets the password from there.
    pub(crate) fn open_with(&self, urls: Vec<Url>) -> Arc<dyn Secrets> {
        Arc::new(Lookup { folder: self.secrets_dir.clone(), urls })
    }
}

impl Secrets for Lookup {
    fn complete(&self, url: &Url) -> Option<&Url> {
        self.urls.iter().find(|given| *given != url && given.without_password() == *url)
    }

    fn get(&self, name: &str) -> Result<String> {
        let variable = format!("MILLRACE_SECRET_{}", name.to_ascii_uppercase().replace('-', "_"));
        if let Ok(value) = std::env::var(&variable) {
            return Ok(value);
        }
        let remedy =
            format!("Set {variable} for the service that connects, or put it in the file {name} in its --secrets-dir.");
        let Some(path) = self.folder.as_ref().map(|folder| folder.join(name)) else {
            return Err(Fault::new(FaultCode::SecretMissing, format!("the secret {name} is not set"), remedy));
        };
        let text = std::fs::read_to_string(&path);
        let text = text.map_err(|error| {
            Fault::new(
                FaultCode::SecretMissing,
                format!("the secret {name} cannot be read from {}: {error}", path.display()),
                remedy,
            )
        })?;
        // Editors add a byte order mark and trailing newlines.
        Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
    }
}
