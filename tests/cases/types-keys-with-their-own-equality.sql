-- Keys are compared as their index compares them: an extension's type, a domain over an enum, a composite,
-- an array and padded text.
-- on_conflict: ignore
--- setup
CREATE SCHEMA ext;
CREATE EXTENSION ltree SCHEMA ext;
CREATE TYPE mood AS ENUM ('low', 'high');
CREATE DOMAIN known_mood AS mood;
CREATE TYPE spot AS (x int, y text);
CREATE TABLE keyed (path ext.ltree, mood known_mood, spot spot, list int[], code char(4), bits bit(3), one "char", n int,
  PRIMARY KEY (path, mood, spot, list, code, bits, one));
INSERT INTO keyed SELECT 'a.b', 'low', ROW(n, NULL)::spot, ARRAY[n, NULL], 'ab', B'101', 'x', 0 FROM generate_series(1, 3) n;
--- changes
UPDATE keyed SET n = 1 WHERE (spot).x = 1;
UPDATE keyed SET mood = 'high', code = 'abc' WHERE (spot).x = 2;
DELETE FROM keyed WHERE (spot).x = 3;
