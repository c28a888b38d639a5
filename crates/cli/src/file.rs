//! A definitions file.

use std::{
    io::{ErrorKind, Read},
    path::Path,
};

use millrace_api::Problem;
use millrace_config::{Definitions, LARGEST_FILE};

use crate::exit::{Failure, Outcome};

pub(crate) struct DefinitionsFile {
    pub definitions: Definitions,
    name: String,
    text: String,
}

fn read(path: &Path) -> std::io::Result<String> {
    let input: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    std::io::read_to_string(input.take(LARGEST_FILE as u64 + 1))
}

impl DefinitionsFile {
    pub(crate) fn read(path: &Path) -> Outcome<Self> {
        let name = path.display().to_string();
        let text = read(path).map_err(|error| match error.kind() {
            ErrorKind::InvalidData => Failure::usage(format!("{name} is not UTF-8 text; save it as UTF-8")),
            _ => Failure::usage(format!("cannot read {name}: {error}")),
        })?;
        if text.len() > LARGEST_FILE {
            return Err(Failure::usage(format!(
                "{name} has more than {LARGEST_FILE} bytes; split it into several files"
            )));
        }
        let definitions = Definitions::from_toml(&text).map_err(|why| Failure::usage(format!("{name}, {why}")))?;
        Ok(Self { definitions, name, text })
    }

    /// Adds the file's name and the line at fault to a validation error.
    pub(crate) fn blame(&self, problem: Problem) -> Failure {
        match &problem.invalid {
            Some(invalid) => Failure::usage(format!("{}, {}", self.name, invalid.locate(&self.text))),
            None => problem.into(),
        }
    }
}
