-- Many inserts go by COPY, and in binary if every column's type has a binary form that Millrace can make.
-- mariadb stops: the column day of plain
-- on_conflict: ignore
--- setup
CREATE TABLE plain (id int8 PRIMARY KEY, small int2, whole int4, flag bool, token uuid, day date, moment timestamp,
    instant timestamptz, rounded timestamptz(2), words text, short varchar(40), padded char(5), raw json, parsed jsonb);
CREATE TABLE mixed (id int PRIMARY KEY, amount numeric, words text);
--- changes
SELECT setseed(0.5);
BEGIN;
INSERT INTO plain
SELECT n, random() * 65534 - 32767, (random() - 0.5) * 4e9, nullif(n % 3, 2)::bool, md5(n::text)::uuid, at::date, at, at, at,
    E'tab\t back\\ line\n\r \\N é 日本', nullif(repeat('x', n % 40), 'x'), 'ab', '{"a": 1, "a": 2 }', '{"b": [1.50, "\u00e9"]}'
FROM (SELECT n, timestamp '2000-01-01' + (random() - 0.5) * interval '1 day' * (ARRAY[3, 3000, 300000, 4800000])[n % 4 + 1] AS at
      FROM generate_series(1, 6000) n) AS times;
INSERT INTO plain (id, small, whole, day, moment, instant, words) VALUES
    (-9223372036854775808, -32768, -2147483648, '-infinity', '-infinity', '-infinity', ''),
    (9223372036854775807, 32767, 2147483647, 'infinity', 'infinity', 'infinity', '\.'),
    (-1, 0, 0, '4714-11-24 BC', '4714-11-24 00:00:00 BC', '4714-11-24 00:00:00+00 BC', NULL),
    (-2, 0, 0, '5874897-12-31', '294276-12-31 23:59:59.999999', '294276-12-31 23:59:59.999999+00', NULL),
    (-3, 0, 0, '0001-02-29 BC', '0001-12-31 23:59:59.000001 BC', '1900-03-01 00:00:00.1+00', NULL);
INSERT INTO mixed SELECT n, n / 7.0, (ARRAY[E'tab\t back\\ line\n\r \\N é \x01', '\.', '', NULL])[n % 4 + 1] FROM generate_series(1, 6000) n;
COMMIT;
