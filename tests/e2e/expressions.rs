//! Seeded expressions over seeded rows mean what they mean to PostgreSQL.

use fastrand::Rng;
use millrace_model::{Value, schema::ColumnTraits};
use millrace_rules::Expression;

use crate::{Pair, SOURCES, rules::serve};

/// Each column's name, type, type id and values.
const COLUMNS: [(&str, &str, u32, &[&str]); 14] = [
    ("s", "smallint", 21, &["0", "7", "-3", "32767"]),
    ("i", "int", 23, &["0", "1", "-7", "12", "2147483647", "-2147483648"]),
    ("b", "bigint", 20, &["2", "-1", "9007199254740993", "10000"]),
    (
        "n",
        "numeric",
        1700,
        &["0", "0.00", "1.10", "-2.5", "0.0001", "9999.9999", "12345678901234567890.123", "NaN", "Infinity"],
    ),
    ("r", "real", 700, &["0", "1.1", "-2.5", "1234567", "1e-10", "NaN"]),
    ("f", "float8", 701, &["0", "1.1", "0.1", "1e15", "1e300", "-Infinity"]),
    ("t", "text", 25, &["", "a", "ab", "a_c", "50%", "é\\x", "ab ", "Zoo"]),
    ("v", "varchar(5)", 1043, &["ab", "ab ", "b", "a%"]),
    ("c", "char(3)", 1042, &["ab", "a", ""]),
    ("o", "boolean", 16, &["t", "f"]),
    ("d", "date", 1082, &["2024-02-29", "2026-12-31", "0001-01-01", "0044-03-15 BC", "infinity"]),
    ("m", "timestamp", 1114, &["2024-02-29 00:00", "2026-12-31 23:59:59.5", "1969-12-31 12:00", "-infinity"]),
    ("z", "timestamptz", 1184, &["2024-02-29 01:00+01", "2026-12-31 23:30-05:30", "0044-03-15 12:00+00 BC"]),
    ("h", "time", 1083, &["00:00", "12:30:15.25", "24:00"]),
];

fn pick(rng: &mut Rng, choices: &str) -> String {
    rng.choice(choices.split(';').collect::<Vec<_>>()).unwrap().to_owned()
}

#[derive(Clone, Copy)]
enum Sort {
    Number,
    Text,
    Moment,
    Truth,
}

fn expression(rng: &mut Rng, sort: Sort, depth: u8) -> String {
    if depth == 0 || rng.u8(..5) == 0 {
        return pick(
            rng,
            match sort {
                Sort::Number => "s;i;i;b;n;n;n;r;f;0;3;-2;1.1;0.50;1e3;2147483648;7.000;NULL::int",
                Sort::Text => "t;t;v;c;'ab';'ab ';'';'it''s';NULL",
                Sort::Moment => {
                    "d;m;z;DATE '2024-02-29';'2026-12-31 23:59:59.5'::timestamp;timestamptz '2024-02-29T00:00:00Z';CAST(z AS date)"
                }
                Sort::Truth => {
                    "o;true;false;NULL::boolean;(h > '12:30');(d >= '2026-1-1');(r = '1.1');(z = '2027-01-01 05:00')"
                }
            },
        );
    }
    let any = rng.choice([Sort::Number, Sort::Number, Sort::Text, Sort::Moment, Sort::Truth]).unwrap();
    let [a, b] = [(); 2].map(|()| expression(rng, sort, depth - 1));
    let [x, y, z] = [(); 3].map(|()| expression(rng, any, depth - 1));
    let (not, condition) = (pick(rng, ";NOT"), expression(rng, Sort::Truth, depth - 1));
    let text = match (sort, rng.u8(..12)) {
        (_, 0) => format!("CASE WHEN {condition} THEN {a} ELSE {b} END"),
        (_, 1) => format!("CASE {x} WHEN {y} THEN {a} END"),
        (_, 2) => format!("coalesce({a}, {b})"),
        (Sort::Number, 3) => format!("- {a}"),
        (Sort::Number, 4) => format!("({a})::{}", pick(rng, "numeric;float8;bigint;real")),
        (Sort::Number, 5) => "d - DATE '2000-01-01'".to_owned(),
        (Sort::Number, _) => format!("{a} {} {b}", pick(rng, "+;-;*;/;/;%")),
        (Sort::Text, 3) => format!("({x})::text"),
        (Sort::Text, _) => format!("{a} || {x}"),
        (Sort::Moment, _) => format!("d {} {}", pick(rng, "+;-"), pick(rng, "s;1;366")),
        (Sort::Truth, 3) => format!("{a} {} {not} {b}", pick(rng, "AND;OR")),
        (Sort::Truth, 4) => format!("{x} IS {not} NULL"),
        (Sort::Truth, 5) => format!("{a} IS {not} {}", pick(rng, "TRUE;FALSE;UNKNOWN")),
        (Sort::Truth, 6) => format!("{x} IS {not} DISTINCT FROM {y}"),
        (Sort::Truth, 7) => format!("{x} {not} IN ({y}, {z}, {})", expression(rng, any, 0)),
        (Sort::Truth, 8) => format!("{x} {not} BETWEEN {y} AND {z}"),
        (Sort::Truth, 9) => format!(
            "{} {not} LIKE {}",
            pick(rng, "t;v;c;t || c"),
            pick(rng, r"'a%';'_b';'%\%';'a\_c';'%b_';'_\\%';v;'%!%' ESCAPE '!';'%a%c'")
        ),
        (Sort::Truth, _) => format!("{x} {} {y}", pick(rng, "=;<>;!=;<;<=;>;>=")),
    };
    // Without them, precedence decides.
    if rng.u8(..4) == 0 { text } else { format!("({text})") }
}

fn table(rng: &mut Rng, rows: usize) -> String {
    let row =
        |id: usize| {
            let values = COLUMNS.map(|(.., values)| {
                if rng.u8(..8) == 0 { "NULL".into() } else { format!("'{}'", rng.choice(values).unwrap()) }
            });
            format!("({id}, {})", values.join(", "))
        };
    let columns = COLUMNS.map(|(name, kind, ..)| format!("{name} {kind}")).join(", ");
    format!(
        "CREATE TABLE sample (id int PRIMARY KEY, {columns}); INSERT INTO sample VALUES {};",
        (0..rows).map(row).collect::<Vec<_>>().join(", ")
    )
}

fn compile(text: &str) -> Result<Expression, String> {
    let mut resolve = |name: &str| {
        let index = COLUMNS.iter().position(|column| column.0 == name).ok_or("unknown")?;
        Ok((
            index,
            ColumnTraits {
                base_type: COLUMNS[index].2,
                order: millrace_model::schema::Order::Bytes,
                ..ColumnTraits::default()
            },
        ))
    };
    Expression::compile(text, false, &mut resolve)
}

/// For each row its value in JSON, or `!` and the class of its error.
const ORACLE: &str = "SET TimeZone = UTC;
    CREATE FUNCTION judge(expression text) RETURNS jsonb LANGUAGE plpgsql AS $$ DECLARE found jsonb = '[]'; value text; row int; BEGIN
        FOR row IN SELECT id FROM sample ORDER BY id LOOP BEGIN
            EXECUTE format('SELECT CASE WHEN v IS NOT NULL THEN concat(''='', v) END FROM (SELECT %s FROM sample WHERE id = %s OFFSET 0) AS it (v)', expression, row) INTO value;
            found = found || jsonb_build_array(value);
        EXCEPTION WHEN OTHERS THEN found = found || to_jsonb('!' || left(SQLSTATE, 2)); END; END LOOP;
        RETURN found;
    END $$;";

#[test]
fn random_expressions_agree_with_postgresql() {
    let (database, mut rng) =
        (SOURCES.database(), Rng::with_seed(std::env::var("SEED").map_or(6, |seed| seed.parse().unwrap())));
    database.sql(&table(&mut rng, 16));
    let names = COLUMNS.map(|(name, ..)| format!("CASE WHEN {name} IS NOT NULL THEN concat({name}) END")).join(", ");
    let rows = database.sql(&format!("SET TimeZone = UTC; SELECT json_build_array({names}) FROM sample ORDER BY id"));
    let rows: Vec<Vec<Option<String>>> = rows.lines().map(|row| serde_json::from_str(row).unwrap()).collect();
    let sorts = [Sort::Number, Sort::Text, Sort::Moment, Sort::Truth, Sort::Truth].into_iter().cycle().take(3000);
    let texts: Vec<String> =
        sorts.zip([1, 2, 3].into_iter().cycle()).map(|(sort, depth)| expression(&mut rng, sort, depth)).collect();
    let accepted: Vec<(&String, Expression)> =
        texts.iter().filter_map(|text| Some((text, compile(text).ok()?))).collect();
    let verdicts = database.sql(
        &accepted
            .iter()
            .fold(ORACLE.to_owned(), |script, (text, _)| script + &format!("SELECT judge($e${text}$e$);\n")),
    );
    let (mut agreed, mut wrong) = (0, Vec::new());
    for ((text, compiled), verdicts) in accepted.iter().zip(verdicts.lines()) {
        for (row, theirs) in rows.iter().zip(serde_json::from_str::<Vec<Option<String>>>(verdicts).unwrap()) {
            let values: Vec<Value<'_>> = row
                .iter()
                .map(|value| value.as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes())))
                .collect();
            let ours = compiled.text(&values).map_or(Some("!22".into()), |text| text.map(|text| format!("={text}")));
            // PostgreSQL promises no order of evaluation, so one side may never come to what fails.
            let may_skip = ["AND", "OR", "CASE", "coalesce", "NULL", " IN"].iter().any(|word| text.contains(word));
            match [&ours, &theirs].contains(&&Some("!22".into())) {
                _ if ours == theirs => agreed += 1,
                true if may_skip && theirs.as_deref() != Some("!42") => {}
                _ => wrong.push(format!("{text} is {theirs:?}, not {ours:?}, for {row:?}")),
            }
        }
    }
    wrong.dedup_by_key(|line| line.split(" is ").next().map(str::to_owned));
    assert!(wrong.is_empty(), "{} differ:\n{}", wrong.len(), wrong[..wrong.len().min(12)].join("\n"));
    assert!(agreed > 16 * 2000, "only {agreed} values were compared");
}

#[test]
fn random_rules_deliver_what_postgresql_selects_in_a_load_and_in_the_stream() {
    let mut rng = Rng::with_seed(11);
    let mut pair = Pair::new(&table(&mut rng, 40));
    let mut sound = |sort| {
        let mut texts = std::iter::repeat_with(|| expression(&mut rng, sort, 2));
        let is_sound = |text: &String| pair.source.try_sql(&format!("SELECT {text} FROM sample")).is_ok();
        texts
            .find(|text| {
                compile(text).is_ok()
                    && !["*", "/", "%", "-", "+", "::"].iter().any(|risk| text.contains(risk) && text.contains("AND"))
                    && is_sound(text)
            })
            .unwrap()
    };
    let rules: Vec<[String; 4]> =
        (0..8).map(|_| [Sort::Truth, Sort::Number, Sort::Text, Sort::Moment].map(&mut sound)).collect();
    let mut definitions = String::new();
    for (n, [filter, number, text, moment]) in rules.iter().enumerate() {
        pair.source.sql(&format!(
            "CREATE TABLE t{n} (LIKE sample INCLUDING ALL); INSERT INTO t{n} SELECT * FROM sample WHERE id % 2 = 0"
        ));
        definitions += &format!(
            "rules.t{n} = {{ columns = ['id', 't'], where = {filter:?}, computed = {{ x = {number:?}, y = {text:?}, z2 = {moment:?} }} }}\n"
        );
    }
    serve(&mut pair, &definitions);
    for n in 0..rules.len() {
        pair.source.sql(&format!("INSERT INTO t{n} SELECT * FROM sample WHERE id % 2 = 1"));
    }
    pair.millrace.wait();
    for (n, [filter, number, text, moment]) in rules.iter().enumerate() {
        let selected = pair.source.sql(&format!(
            "SET TimeZone = UTC; SELECT id, t, {number}, {text}, {moment} FROM sample WHERE {filter} ORDER BY id"
        ));
        assert_eq!(pair.target.sql(&format!("SET TimeZone = UTC; TABLE t{n} ORDER BY id")), selected, "{:?}", rules[n]);
    }
}
