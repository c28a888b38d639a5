//! Takes passwords and tokens out of the command line, which every user of the machine can read.
//!
//! A process cannot safely rewrite its own arguments. So it replaces itself with one that has masked arguments, and
//! gets the real ones through its environment, which only its own user can read.

use std::{ffi::OsString, os::unix::process::CommandExt, process::Command};

use millrace_model::mask_passwords;

const VARIABLE: &str = "MILLRACE_HIDDEN_ARGUMENTS";
const SECRET_FLAGS: [&str; 4] = ["--token", "--read-token", "--webhook", "--kafka-option"];

fn masked(arguments: &[String]) -> Vec<String> {
    let before = [""].into_iter().chain(arguments.iter().map(String::as_str));
    let mask = |(argument, before): (&String, &str)| match argument.split_once('=') {
        _ if SECRET_FLAGS.contains(&before) => "****".to_owned(),
        Some((flag, _)) if SECRET_FLAGS.contains(&flag) => format!("{flag}=****"),
        _ => mask_passwords(argument),
    };
    arguments.iter().zip(before).map(mask).collect()
}

/// The arguments as they were typed. If any is secret, this returns only in the process that replaces this one.
pub(crate) fn typed_arguments() -> Vec<OsString> {
    let shown: Vec<OsString> = std::env::args_os().collect();
    let texts: Vec<String> = shown.iter().map(|argument| argument.to_string_lossy().into_owned()).collect();
    let hidden = std::env::var(VARIABLE).ok().and_then(|json| serde_json::from_str(&json).ok());
    let masked = masked(&texts);
    if let Some(hidden) = hidden {
        return hidden;
    } else if masked != texts
        && let (Ok(program), Ok(json)) = (std::env::current_exe(), serde_json::to_string(&shown))
    {
        let error = Command::new(program).arg0(&masked[0]).args(&masked[1..]).env(VARIABLE, json).exec();
        crate::exit::remark(format!("warning: other users can read this command line, which has a secret: {error}"));
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_and_tokens_are_masked() {
        let typed = "millrace mirror postgres://a:hunter2@b/c --store=postgres://a:hunter2@b/d --token hunter2 --read-token=hunter2 --ddl keep";
        let shown = masked(&typed.split(' ').map(String::from).collect::<Vec<_>>()).join(" ");
        assert_eq!(shown, typed.replace("hunter2", "****"));
    }
}
