//! Masks: a keyed hash of a value's text, so that equal values still join.

use hmac::{Hmac, KeyInit, Mac};
use millrace_model::{Result, Secret, Secrets, binding::RowRules};
use sha2::{Digest, Sha256};

#[derive(Clone)]
pub struct Masker(Hmac<Sha256>);

impl Masker {
    /// `None` if the subscription has no key.
    pub fn open(row_rules: &RowRules, secrets: &dyn Secrets) -> Result<Option<Self>> {
        let key = row_rules.mask_key.as_ref().map(|key| key.resolve(secrets)).transpose()?;
        Ok(key.map(|key| Self(Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length"))))
    }

    /// A fingerprint of the key.
    pub fn check(&self) -> String {
        String::from_utf8_lossy(&self.mask(b"millrace")[..8]).into_owned()
    }

    /// The value's mask, in hexadecimal.
    pub fn mask(&self, value: &[u8]) -> [u8; 64] {
        let mut text = [0; 64];
        hex::encode_to_slice(self.0.clone().chain_update(value).finalize().into_bytes(), &mut text)
            .expect("32 bytes take 64 digits");
        text
    }
}

/// The rules as a queue may carry them: the stand-in for the mask key only shows when that changes.
pub fn without_key(row_rules: &RowRules) -> RowRules {
    let stand_in = |key: &Secret| Secret::from(hex::encode(&Sha256::digest(key.as_written())[..4]));
    RowRules { mask_key: row_rules.mask_key.as_ref().map(stand_in), ..row_rules.clone() }
}
