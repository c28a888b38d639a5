//! Millrace's processes and commands, run as a user would run them.

use std::{
    collections::BTreeMap,
    fs::OpenOptions,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use serde_json::Value;
use tempfile::TempDir;

use crate::{Database, PATIENCE, free_port, output, until, until_some};

pub const SERVICES: [&str; 4] = ["capture", "router", "apply", "control"];

/// A child that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, name: &str) {
        output(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.0.id())]));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn expect(&self, code: i32, phrases: &[&str]) {
        let said = format!("{}{}", self.stdout, self.stderr);
        assert!(
            self.code == code && phrases.iter().all(|phrase| said.contains(phrase)),
            "wanted {code} and {phrases:?}, got {self:#?}"
        );
    }
}

/// One installation, with a working folder and an API address of its own.
pub struct Deployment {
    binary: PathBuf,
    environment: BTreeMap<String, String>,
    processes: BTreeMap<String, Process>,
    arguments: BTreeMap<String, Vec<String>>,
    folder: TempDir,
    pub address: String,
}

impl Deployment {
    pub fn new(binary: impl AsRef<Path>) -> Self {
        Self {
            binary: binary.as_ref().canonicalize().unwrap(),
            environment: BTreeMap::new(),
            processes: BTreeMap::new(),
            arguments: BTreeMap::new(),
            folder: TempDir::new_in(std::env::var_os("SERVER_FILES").map_or_else(std::env::temp_dir, PathBuf::from))
                .unwrap(),
            address: format!("127.0.0.1:{}", free_port()),
        }
    }

    /// For the processes that are started from now on.
    pub fn set_binary(&mut self, binary: impl AsRef<Path>) {
        self.binary = binary.as_ref().canonicalize().unwrap();
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn set(&mut self, variable: &str, value: &str) {
        self.environment.insert(variable.into(), value.into());
    }

    pub fn write(&self, file: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.folder().join(file), text).unwrap();
    }

    pub fn command(&self, arguments: &[impl AsRef<std::ffi::OsStr>]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).current_dir(self.folder()).stdin(Stdio::null()).env_clear().env("HOME", self.folder());
        // Reading the public authorities would take most of a command's time, and no test needs one.
        command.env("SSL_CERT_FILE", "/dev/null");
        command.env("MILLRACE_API", format!("http://{}", self.address)).envs(&self.environment);
        command
    }

    /// Starts a process under a name by which it can be killed and started again.
    pub fn start(&mut self, name: &str, arguments: &[&str]) {
        self.arguments.insert(name.into(), arguments.iter().map(ToString::to_string).collect());
        self.restart(name);
    }

    /// Kills it first if it runs.
    pub fn restart(&mut self, name: &str) {
        self.kill(name);
        let log = OpenOptions::new().create(true).append(true).open(self.folder().join("log")).unwrap();
        let child = self.command(&self.arguments[name]).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        self.processes.insert(name.into(), Process(child));
    }

    /// With SIGKILL.
    pub fn kill(&mut self, name: &str) {
        self.processes.remove(name);
    }

    pub fn process(&self, name: &str) -> &Process {
        &self.processes[name]
    }

    /// `None` unless it has been started and not stopped.
    pub fn pid(&self, name: &str) -> Option<u32> {
        self.processes.get(name).map(|process| process.0.id())
    }

    /// With SIGTERM. Returns its exit status.
    pub fn stop(&mut self, name: &str) -> Option<i32> {
        self.process(name).signal("TERM");
        self.until_ended(name)
    }

    /// Waits for it to end by itself. Returns its exit status.
    pub fn until_ended(&mut self, name: &str) -> Option<i32> {
        let mut process = self.processes.remove(name).unwrap();
        until_some("it has ended", || process.0.try_wait().unwrap()).code()
    }

    /// Starts `millrace mirror` under the name `mirror`.
    pub fn mirror(&mut self, source_url: &str, target_url: &str, more: &[&str]) {
        self.start("mirror", &[&["mirror", source_url, target_url, "--listen", &self.address.clone()], more].concat());
    }

    /// Starts all four services in one process, under the name `all`.
    pub fn serve(&mut self, store: &Database, definitions: &str, more: &[&str]) {
        self.write("start.toml", definitions);
        self.start(
            "all",
            &[&["serve", "--store", &store.url(), "--listen", &self.address.clone(), "-f", "start.toml"], more]
                .concat(),
        );
    }

    /// Starts each service in a process of its own, under its name.
    pub fn serve_apart(&mut self, store: &Database, definitions: &str, more: &[&str]) {
        self.write("start.toml", definitions);
        let address = self.address.clone();
        for service in SERVICES {
            let flags: &[&str] = if service == "control" { &["--listen", &address, "-f", "start.toml"] } else { &[] };
            self.start(service, &[&["serve", service, "--store", &store.url()], flags, more].concat());
        }
    }

    /// What all its processes have logged.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder().join("log")).unwrap_or_default()
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        let output = self.command(arguments).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Outcome { code: output.status.code().unwrap(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        let outcome = self.run(arguments);
        outcome.expect(0, &[]);
        outcome.stdout
    }

    #[track_caller]
    pub fn define(&self, definitions: &str, more: &[&str]) -> Outcome {
        self.until_answering();
        self.write("more.toml", definitions);
        self.run(&[&["define", "-f", "more.toml"], more].concat())
    }

    pub fn try_wait(&self, streams: &[&str]) -> Outcome {
        self.run(&[&["wait", "--timeout", &PATIENCE.as_secs().to_string()], streams].concat())
    }

    #[track_caller]
    pub fn wait(&self) {
        self.try_wait(&[]).expect(0, &[]);
    }

    #[track_caller]
    pub fn until_answering(&self) {
        until("the API answers", || self.run(&["status"]).code != 3);
    }

    /// A stream's part of the status; null while there is none.
    pub fn stream(&self, name: &str) -> Value {
        let status: Value = serde_json::from_str(&self.run(&["status", "--json"]).stdout).unwrap_or_default();
        let is_it = |stream: &&Value| {
            name.split_once('/') == stream["subscription"].as_str().zip(stream["destination"].as_str())
        };
        status["streams"].as_array().and_then(|streams| streams.iter().find(is_it)).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn until_state(&self, name: &str, state: &str) -> Value {
        until_some(&format!("{name} is {state}"), || Some(self.stream(name)).filter(|stream| stream["state"] == state))
    }

    /// Waits until the stream is lost for this cause, and runs the commands that its error names.
    #[track_caller]
    pub fn follow_remedy(&self, name: &str, cause: &str) {
        let error = until_some(&format!("{name} is lost: {cause}"), || {
            let stream = self.stream(name);
            stream["error"]
                .as_str()
                .filter(|error| stream["state"] == "lost" && error.contains(cause))
                .map(String::from)
        });
        let commands: Vec<_> = error.split('`').filter_map(|part| part.strip_prefix("millrace ")).collect();
        assert!(!commands.is_empty(), "{error}");
        for command in commands.iter() {
            self.ok(&command.split(' ').collect::<Vec<_>>());
        }
    }

    #[track_caller]
    pub fn fetch(&self, route: &str) -> String {
        output(Command::new("curl").args(["-sSf", "--noproxy", "*", &format!("http://{}{route}", self.address)]))
    }

    /// The list called `key` in what a command prints with `--json`.
    #[track_caller]
    pub fn list(&self, key: &str, arguments: &[&str]) -> Vec<Value> {
        let answer: Value = serde_json::from_str(&self.ok(&[arguments, &["--json"]].concat())).unwrap();
        answer[key].as_array().unwrap().clone()
    }

    /// One of a stream's counters, in the process that serves the API.
    #[track_caller]
    pub fn counter(&self, name: &str, stream: &str) -> u64 {
        let metrics = self.fetch("/metrics");
        let is_it = |line: &&str| {
            line.starts_with(&format!("millrace_{name}_total")) && line.contains(&format!("\"{stream}\""))
        };
        metrics
            .lines()
            .find(is_it)
            .and_then(|line| line.rsplit_once(' ')?.1.parse().ok())
            .expect("the counter is there")
    }

    #[track_caller]
    pub fn conflicts(&self) -> Vec<Value> {
        self.list("conflicts", &["conflicts"])
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let last: Vec<&str> = log.lines().rev().take(40).collect();
            eprintln!("the end of Millrace's log:\n{}", last.into_iter().rev().collect::<Vec<_>>().join("\n"));
        }
    }
}
