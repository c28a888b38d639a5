//! The values of the keys for topics and files.

use std::{collections::BTreeMap, time::Duration};

use millrace_model::{Result, Secret, Secrets, settings::scalar};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[default]
    Transaction,
    Debezium,
    Xml,
}

/// As Debezium's `decimal.handling.mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Decimals {
    #[default]
    Precise,
    Double,
    String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interval(#[serde(with = "humantime_serde")] pub Duration);

/// librdkafka's properties.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct KafkaOptions(BTreeMap<String, Secret>);

impl KafkaOptions {
    /// With these, whoever may define a destination could run programs on the machine.
    const REFUSED: [&str; 5] =
        ["plugin.library.paths", "ssl.engine.location", "ssl.providers", "sasl.kerberos.kinit.cmd", "interceptors"];

    /// In TOML, a key with dots and without quotes makes tables within tables.
    fn add(&mut self, key: String, value: serde_json::Value) -> Result<(), String> {
        if let serde_json::Value::Object(inner) = value {
            return inner.into_iter().try_for_each(|(part, value)| {
                self.add(if key.is_empty() { part } else { format!("{key}.{part}") }, value)
            });
        }
        let value =
            scalar(value).filter(|_| !key.is_empty()).ok_or("write options as { \"security.protocol\" = \"SSL\" }")?;
        if Self::REFUSED.iter().any(|refused| key.ends_with(refused)) {
            return Err(format!("the option {key} would run other programs, and is not allowed; leave it out"));
        }
        match Secret::from(value) {
            value if value.is_malformed() => {
                Err(format!("write the option {key} as its value, or as ${{secret:NAME}} alone"))
            }
            value => Ok(_ = self.0.insert(key, value)),
        }
    }

    pub fn masked(&self) -> Self {
        let is_secret =
            |key: &str| ["password", "secret", "passphrase", ".pem", ".config"].iter().any(|word| key.contains(word));
        Self(
            self.0
                .iter()
                .map(|(key, value)| (key.clone(), if is_secret(key) { value.masked() } else { value.clone() }))
                .collect(),
        )
    }

    pub(crate) fn unmask(&mut self, stored: Option<&Self>) -> Result<(), String> {
        for (key, value) in self.0.iter_mut().filter(|(_, value)| value.is_mask()) {
            let stored = stored.and_then(|stored| stored.0.get(key)).cloned();
            *value = stored.ok_or_else(|| format!("its option {key} is ****; write the value, or ${{secret:NAME}}"))?;
        }
        Ok(())
    }

    pub fn resolve(&self, secrets: &dyn Secrets) -> Result<Vec<(String, String)>> {
        self.0.iter().map(|(key, value)| Ok((key.clone(), value.resolve(secrets)?))).collect()
    }
}

impl<'de> Deserialize<'de> for KafkaOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut options = Self::default();
        options.add(String::new(), Deserialize::deserialize(deserializer)?).map(|()| options).map_err(D::Error::custom)
    }
}
