//! A database's own client program.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

/// Returns what it printed, or else its errors.
pub(crate) fn run_with_input(client: &mut Command, script: &str) -> Result<String, String> {
    let mut child = client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || input.write_all(script.as_bytes()));
        child.wait_with_output().unwrap()
    });
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// A connection that stays open between statements, and with it its transaction and locks.
pub struct Session {
    client: Child,
    replies: BufReader<ChildStdout>,
    echo: &'static str,
}

impl Session {
    /// `echo` makes the client print the word END.
    pub(crate) fn new(client: &mut Command, echo: &'static str) -> Self {
        let mut client = client.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { replies: BufReader::new(client.stdout.take().unwrap()), client, echo }
    }

    #[track_caller]
    pub fn sql(&mut self, script: &str) -> String {
        const END: &str = "end of reply";
        writeln!(self.client.stdin.as_ref().unwrap(), "{script};\n{}", self.echo.replace("END", END)).unwrap();
        let mut rows = String::new();
        while !rows.trim_end().ends_with(END) {
            assert!(self.replies.read_line(&mut rows).unwrap() > 0, "the session failed in: {script:.500}");
        }
        rows.trim_end().trim_end_matches(END).trim_end().replace('\t', "|")
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.client.kill();
        let _ = self.client.wait();
    }
}
