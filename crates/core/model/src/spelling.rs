//! Hints for a mistyped word.

use crate::{fault::printable, url::mask};

/// Rewords serde's complaint, with the nearest known word for an unknown one.
pub fn explain(message: &str) -> String {
    // serde quotes the word that it met, then those that it knows, in backticks.
    let mut words = message.split('`').skip(1).step_by(2);
    let what = [("unknown field", "key"), ("unknown variant", "value")]
        .into_iter()
        .find_map(|(serde_says, what)| message.starts_with(serde_says).then_some(what));
    let explained = match (what, words.next()) {
        (Some(what), Some(unknown)) => {
            let known: Vec<&str> = words.collect();
            let near = nearest(unknown, known.iter().copied()).unwrap_or_default();
            format!("unknown {what} `{unknown}`; did you mean `{near}`? Known here: {}", known.join(", "))
        }
        _ => message.replace("missing field", "add the missing key"),
    };
    printable(&mask(&explained))
}

pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.to_lowercase().chars().take(LONGEST_WORD).collect();
    known.into_iter().min_by_key(|known| strsim::damerau_levenshtein(&word, known))
}

/// Comparing takes time by the square of the length.
const LONGEST_WORD: usize = 63;
