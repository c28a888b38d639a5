//! libpq's `require_auth`: the ways in which a server may ask a client to log in.

use crate::{DbError, error::UNSUPPORTED};

const METHODS: [&str; 7] = ["password", "md5", "gss", "sspi", "scram-sha-256", "oauth", "none"];

#[derive(Clone)]
pub(crate) struct RequireAuth {
    text: String,
    allowed: Vec<&'static str>,
}

impl RequireAuth {
    pub(crate) fn parse(text: String) -> Result<Self, String> {
        let is_negated = text.starts_with('!');
        let named = text.split(',').map(|word| if is_negated { word.strip_prefix('!') } else { Some(word) });
        let named: Option<Vec<&str>> = named.map(|word| word.filter(|word| METHODS.contains(word))).collect();
        let named = named
            .ok_or_else(|| format!("require_auth lists some of {}, all with ! or all without", METHODS.join(", ")))?;
        let allowed = METHODS.into_iter().filter(|method| named.contains(method) != is_negated).collect();
        Ok(Self { text, allowed })
    }

    pub(crate) fn check(&self, method: &str) -> Result<(), DbError> {
        if self.allowed.contains(&method) {
            return Ok(());
        }
        let message = format!("the server's login method is {method}, and require_auth is {}", self.text);
        Err(DbError { code: Some(UNSUPPORTED.into()), message, constraint: String::new(), routine: String::new() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_allow_or_forbid() {
        let allows = |text: &str, method| RequireAuth::parse(text.into()).unwrap().check(method).is_ok();
        assert!(allows("md5,scram-sha-256", "md5") && !allows("md5,scram-sha-256", "none"));
        assert!(allows("!password,!md5", "none") && !allows("!password,!md5", "password"));
        assert!(
            ["md5,!password", "!md5,password", "scram"]
                .iter()
                .all(|text| RequireAuth::parse(text.to_string()).is_err())
        );
    }
}
