//! MariaDB and SQLite, driven through their own programs, so that no check shares code with Millrace.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use crate::{Database, Server, Session, database::PINNED, provide, run_with_input, until};

static MARIADB: LazyLock<PathBuf> = LazyLock::new(|| provide(&["mariadb"]));
static SQLITE: LazyLock<PathBuf> = LazyLock::new(|| provide(&["sqlite3"]));

/// The source's tables that have rows, each with its name elsewhere and the columns that are not generated.
const TABLES: &str = "
    SELECT coalesce(json_agg(json_build_array(c.oid::regclass, CASE nspname WHEN 'public' THEN '' ELSE nspname || '_' END || relname,
        ARRAY(SELECT ARRAY[attname::text, quote_ident(attname), format_type(atttypid, atttypmod)] FROM pg_attribute
              WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum))), '[]')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND relpersistence = 'p' AND nspname NOT IN ('millrace', 'pg_catalog', 'information_schema')";

#[derive(Clone)]
pub struct MariaDb(pub Arc<Server>);

impl MariaDb {
    pub fn start(settings: &[&str]) -> Self {
        Self(Arc::new(Server::start("mariadb", settings)))
    }

    /// A fresh database. Its default collation folds case and accents, as most do.
    pub fn database(&self) -> Other {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("db{}", NEXT.fetch_add(1, Ordering::Relaxed));
        Other::MariaDb(self.clone(), "mysql".into()).sql(&format!("CREATE DATABASE {name} COLLATE utf8mb4_general_ci"));
        Other::MariaDb(self.clone(), name)
    }
}

/// A destination that is not PostgreSQL. Names in its SQL may be in double quotes.
pub enum Other {
    MariaDb(MariaDb, String),
    Sqlite(PathBuf),
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Other {
    /// The file that a deployment in this folder has for `sqlite:NAME`.
    pub fn sqlite(folder: &Path, name: &str) -> Self {
        std::fs::create_dir_all(folder.join("millrace-files")).unwrap();
        Self::Sqlite(folder.join("millrace-files").join(name))
    }

    pub fn is_mariadb(&self) -> bool {
        matches!(self, Self::MariaDb(..))
    }

    pub fn url(&self) -> String {
        match self {
            Self::MariaDb(server, name) => format!("mysql://root@127.0.0.1:{}/{name}", server.0.port),
            Self::Sqlite(path) => format!("sqlite:{}", path.file_name().unwrap().display()),
        }
    }

    fn client(&self) -> Command {
        let mut command;
        match self {
            Self::MariaDb(server, name) => {
                command = Command::new(MARIADB.join("mariadb"));
                command.args(["--no-defaults", "-h127.0.0.1", "-uroot", "-BNrn", "--default-character-set=utf8mb4"]);
                command
                    .args(["--max-allowed-packet=1G", "--init-command=SET sql_mode = 'ANSI_QUOTES,STRICT_ALL_TABLES'"]);
                command.arg(format!("-P{}", server.0.port)).arg(name);
            }
            Self::Sqlite(path) => {
                command = Command::new(&*SQLITE);
                command.args(["-batch", "-bail", "-tabs", "-nullvalue", "NULL", "-cmd", ".timeout 60000"]).arg(path);
            }
        }
        command
    }

    pub fn try_sql(&self, script: &str) -> Result<String, String> {
        run_with_input(&mut self.client(), script).map(|rows| rows.replace('\t', "|"))
    }

    /// Returns its rows, a line each, with `|` between values.
    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        self.try_sql(script).unwrap_or_else(|error| panic!("{error}\nin: {script:.500}"))
    }

    /// Waits until a query, which may fail meanwhile, returns true.
    #[track_caller]
    pub fn until(&self, query: &str) {
        until(query, || self.try_sql(query).as_deref() == Ok("1"));
    }

    pub fn session(&self) -> Session {
        Session::new(&mut self.client(), "SELECT 'END';")
    }

    pub fn columns(&self, table: &str) -> String {
        let table = table.replace('\'', "''");
        self.sql(&match self {
            Self::MariaDb(..) => format!(
                "SELECT group_concat(column_name ORDER BY ordinal_position) FROM information_schema.columns
                 WHERE table_schema = database() AND table_name = '{table}'"
            ),
            Self::Sqlite(_) => format!("SELECT group_concat(name) FROM pragma_table_info('{table}')"),
        })
    }

    /// A line for each row, with each value's text in hexadecimal.
    fn dump(&self, table: &str, columns: &[[String; 3]]) -> String {
        let value = |[name, ..]: &[String; 3]| match (self, quoted(name)) {
            (Self::MariaDb(..), name) => format!("hex(cast({name} AS binary))"),
            (Self::Sqlite(_), name) => {
                format!(
                    "CASE typeof({name}) WHEN 'null' THEN NULL WHEN 'real' THEN hex(quote({name})) ELSE hex({name}) END"
                )
            }
        };
        self.sql(&format!(
            "SELECT 0, {}, 0 FROM {}",
            columns.iter().map(value).collect::<Vec<_>>().join(", "),
            quoted(table)
        ))
    }

    /// Its values, read back as the source's types, are the source's. Only a number's spelling may differ.
    #[track_caller]
    pub fn assert_equals(&self, source: &Database) {
        let tables: Vec<(String, String, Vec<[String; 3]>)> =
            serde_json::from_str(&source.sql(&format!("{PINNED} {TABLES}"))).unwrap();
        let mut script = format!("{PINNED} SET lc_monetary = 'C'; CREATE TEMP TABLE dumped (line text);");
        for (table, name, columns) in tables {
            let plain = |value: String, kind: &str| match kind {
                "numeric" => format!("trim_scale({value})"),
                "double precision" => format!("{value} + 0"),
                _ => value,
            };
            let back = columns.iter().zip(2..).map(|([.., kind], at): (_, u32)| {
                let bytes = format!("decode(nullif(line[{at}], 'NULL'), 'hex')");
                plain(if kind == "bytea" { bytes } else { format!("convert_from({bytes}, 'UTF8')::{kind}") }, kind)
            });
            let expressions = columns.iter().map(|[_, name, kind]| plain(name.clone(), kind));
            let rows =
                |values: Vec<String>, from: &str| format!("SELECT ROW({})::text AS row FROM {from}", values.join(", "));
            let theirs = rows(
                back.collect(),
                "(SELECT string_to_array(line, '|') FROM pg_temp.dumped OFFSET 0) AS split (line)",
            );
            let (ours, dump) = (rows(expressions.collect(), &format!("ONLY {table}")), self.dump(&name, &columns));
            script += &format!(
                "TRUNCATE pg_temp.dumped; COPY pg_temp.dumped FROM STDIN;\n{dump}{}\\.\n
                 SELECT $name${name}$name$, sum(side), left(row, 400) FROM (SELECT 1 AS side, * FROM ({theirs}) t UNION ALL SELECT -1, * FROM ({ours}) o) AS sides
                 GROUP BY row HAVING sum(side) <> 0 LIMIT 6;",
                if dump.is_empty() { "" } else { "\n" }
            );
        }
        let differences = source.sql(&script);
        assert!(
            differences.is_empty(),
            "{} has these rows too often (1) or too seldom (-1):\n{differences}",
            self.url()
        );
    }
}
