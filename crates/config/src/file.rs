//! The TOML form of definitions, with errors that show the line.

use millrace_model::{mask, printable, spelling::explain};
use toml::de::DeTable;

use crate::{Definitions, Invalid};

pub const LARGEST_FILE: usize = 1 << 20;

impl Definitions {
    pub fn from_toml(text: &str) -> Result<Self, String> {
        // A rule of several lines must not change, and start a load, with the editor that saves it.
        let text = &text.replace("\r\n", "\n");
        toml::from_str(text).map_err(|error| {
            let message = explain(error.message());
            match error.span() {
                Some(span) => at_line(text, span.start, &message),
                None => message,
            }
        })
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("definitions hold only strings, lists and tables")
    }
}

impl Invalid {
    /// The message, with the line of `text` that it is about if that is there.
    pub fn locate(&self, text: &str) -> String {
        let offset = DeTable::parse(text).ok().and_then(|root| {
            let collection = root.get_ref().get(self.kind.collection())?;
            let definition = collection.get_ref().get(self.name.as_str())?;
            let rule =
                self.rule.as_deref().and_then(|pattern| definition.get_ref().get("rules")?.get_ref().get(pattern));
            let definition = rule.unwrap_or(definition);
            let value = self.key.as_deref().and_then(|key| definition.get_ref().get(key));
            Some(value.unwrap_or(definition).span().start)
        });
        offset.map_or_else(|| self.to_string(), |offset| at_line(text, offset, &self.to_string()))
    }
}

/// A site's key is text, and a rule's is a list.
fn has_key(line: &str) -> bool {
    let packed = line.to_lowercase().replace([' ', '\t'], "");
    packed.match_indices("key=").any(|(at, word)| !packed[at + word.len()..].starts_with('['))
}

fn at_line(text: &str, offset: usize, message: &str) -> String {
    const LONGEST_SHOWN: usize = 200;
    let number = text.as_bytes().iter().take(offset).filter(|&&byte| byte == b'\n').count();
    let line = mask(text.lines().nth(number).unwrap_or_default().trim());
    let line: String = line.chars().take(LONGEST_SHOWN).collect();
    let secret_key = line.split_once('=').filter(|(key, _)| {
        key.to_lowercase().contains("pass")
            || line.contains("mask_key")
            || key.contains("ask") && key.contains("key")
            || has_key(&line)
    });
    let line = secret_key.map_or(line.clone(), |(key, _)| format!("{key}= ****"));
    let pasted = line.chars().find(|c| "“”‘’".contains(*c) || c.is_whitespace() && !c.is_ascii());
    let hint = pasted.map(|c| format!(" (the line has U+{:04X}, which only looks like a space or a quote)", c as u32));
    format!("line {}: {message}{}\n    {}", number + 1, hint.unwrap_or_default(), printable(&line.replace('\t', " ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "[sources.shop]\nurl = \"postgres://u:pw@h/d\"\n[destinations.void]\nurl = \"null:\"\n\
                        [subscriptions.sales]\nsource = \"shop\"\ndestinations = [\"void\"]\n";

    #[test]
    fn a_misspelt_key_shows_its_line_and_the_nearest_key_but_no_password() {
        let error = Definitions::from_toml(&FILE.replacen("url", "ulr", 1)).unwrap_err();
        assert!(error.starts_with("line 2: unknown key `ulr`; did you mean `url`?"), "{error}");
        assert!(error.ends_with("ulr = \"postgres://u:****@h/d\""), "{error}");
        let error = Definitions::from_toml("[sources.a]\npassword = \"hunter2\"").unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
        let error = Definitions::from_toml("[sources]\na = \"postgres://u:hunter2@h\"").unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }

    #[test]
    fn a_misspelt_reference_shows_its_line() {
        let text = FILE.replace("source = \"shop\"", "source = \"shpo\"");
        let invalid = Definitions::from_toml(&text).unwrap().validate().unwrap_err();
        let shown = invalid.locate(&text);
        assert!(shown.starts_with("line 6:") && shown.contains("did you mean \"shop\""), "{shown}");
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let clean = format!("{FILE}\n[rule_sets.own]\nwhere = '''a\nand b'''");
        let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        assert_eq!(Definitions::from_toml(&saved).unwrap(), Definitions::from_toml(&clean).unwrap());
    }

    #[test]
    fn characters_pasted_from_a_web_page_are_pointed_out() {
        for (pasted, named) in [("url =\u{a0}'null:'", "U+00A0"), ("url = “null:”", "U+201C")] {
            assert!(Definitions::from_toml(&format!("[destinations.a]\n{pasted}")).unwrap_err().contains(named));
        }
    }

    #[test]
    fn an_export_reads_back() {
        let definitions = Definitions::from_toml(FILE).unwrap();
        assert_eq!(Definitions::from_toml(&definitions.to_toml()).unwrap(), definitions);
    }

    #[test]
    fn deep_nesting_is_refused() {
        assert!(Definitions::from_toml(&format!("a = {}", "[".repeat(100_000))).is_err());
    }
}
