//! libpq's password file, whose lines are `host:port:database:user:password`.

use std::{os::unix::fs::PermissionsExt, path::Path};

/// The fields of a line, each with whether it is a bare `*`.
fn fields(line: &str) -> Vec<(String, bool)> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut is_escaped = false;
    let mut chars = line.chars();
    loop {
        match chars.next() {
            Some('\\') => {
                field.push(chars.next().unwrap_or('\\'));
                is_escaped = true;
            }
            Some(c) if c != ':' => field.push(c),
            end => {
                let is_any = !std::mem::take(&mut is_escaped) && field == "*";
                fields.push((std::mem::take(&mut field), is_any));
                if end.is_none() {
                    return fields;
                }
            }
        }
    }
}

fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#')).map(fields);
    let mut matching =
        lines.filter(|entry| entry.iter().zip(wanted).all(|((field, is_any), wanted)| *is_any || field == wanted));
    matching.find_map(|entry| Some(entry.into_iter().nth(wanted.len())?.0))
}

/// The error says why a file that is there is not used.
pub(super) fn password(path: &Path, wanted: [&str; 4]) -> Result<Option<String>, String> {
    let Ok(found) = path.metadata() else { return Ok(None) };
    if found.permissions().mode() & 0o077 != 0 {
        return Err(format!("{} is not used, since others can read it; run chmod 600 on it", path.display()));
    }
    std::fs::read_to_string(path)
        .map(|text| find(&text, wanted))
        .map_err(|error| format!("{} cannot be read: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_that_fits_counts() {
        let text =
            "\u{feff}#h:*:*:*:no\r\nh:1:\\*:u:no\r\nh:1:d\r\n\\:\\:1:*:*:u:six\r\nh:*:d:u:a\\:b\\\\ \r\n*:*:*:*:any";
        let found = [["h", "1", "d", "u"], ["::1", "1", "d", "u"], ["h", "1", "e", "u"]]
            .map(|wanted| find(text, wanted).unwrap());
        assert_eq!(found, ["a:b\\ ", "six", "any"]);
    }
}
