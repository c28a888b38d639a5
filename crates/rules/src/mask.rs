//! Masks: a keyed hash of a value's text, so that equal values still join.

use hmac::{Hmac, KeyInit, Mac};
use millrace_model::{Result, Secrets, binding::Shaping, definitions::Secret};
use sha2::{Digest, Sha256};

#[derive(Clone)]
pub struct Masker(Hmac<Sha256>);

impl Masker {
    /// `None` if the subscription has no key.
    pub fn open(shaping: &Shaping, secrets: &dyn Secrets) -> Result<Option<Self>> {
        let key = shaping.mask_key.as_ref().map(|key| key.resolve(secrets)).transpose()?;
        Ok(key.map(|key| Self(Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length"))))
    }

    /// Differs from key to key.
    pub fn check(&self) -> String {
        String::from_utf8_lossy(&self.mask(b"millrace")[..8]).into_owned()
    }

    /// In hexadecimal.
    pub fn mask(&self, value: &[u8]) -> [u8; 64] {
        let mut text = [0; 64];
        hex::encode_to_slice(self.0.clone().chain_update(value).finalize().into_bytes(), &mut text)
            .expect("32 bytes take 64 digits");
        text
    }
}

/// Fit for a queue: what stands for the key only shows when it changes.
pub fn without_key(shaping: &Shaping) -> Shaping {
    let stand_in = |key: &Secret| Secret::from(hex::encode(&Sha256::digest(key.as_written())[..4]));
    Shaping { mask_key: shaping.mask_key.as_ref().map(stand_in), ..shaping.clone() }
}
