//! LIKE.

use millrace_types::value::Failure;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Exactly(char),
    One,
    Any,
}

#[derive(Debug)]
pub(crate) struct Pattern(Vec<Part>);

impl Pattern {
    pub(crate) fn new(pattern: &str, escape: Option<char>) -> Result<Self, Failure> {
        let mut parts = Vec::new();
        let mut chars = pattern.chars();
        while let Some(c) = chars.next() {
            parts.push(match c {
                _ if Some(c) == escape => {
                    Part::Exactly(chars.next().ok_or("a LIKE pattern ends with its escape character")?)
                }
                '_' => Part::One,
                '%' => Part::Any,
                _ => Part::Exactly(c),
            });
        }
        Ok(Self(parts))
    }

    pub(crate) fn matches(&self, text: &str) -> bool {
        let mut parts = &self.0[..];
        let mut rest = text.chars();
        // Only the last % ever needs to take more.
        let mut fallback = None;
        loop {
            match parts {
                [Part::Any] => return true,
                [Part::Any, more @ ..] => (parts, fallback) = (more, Some((more, rest.clone()))),
                _ => match (parts.first(), rest.next()) {
                    (None, None) => return true,
                    (Some(part), Some(c)) if *part == Part::One || *part == Part::Exactly(c) => parts = &parts[1..],
                    _ => {
                        let Some((after, from)) = &mut fallback else { return false };
                        if from.next().is_none() {
                            return false;
                        }
                        (parts, rest) = (after, from.clone());
                    }
                },
            }
        }
    }
}
