-- Many changes to a keyless table are found in one pass, or through an index, each copy once.
-- on_conflict: ignore
--- setup
CREATE TABLE bare (n int, note text);
CREATE TABLE indexed (n int, note text);
CREATE INDEX ON indexed (n);
INSERT INTO bare SELECT nullif(n % 700, 0), 'x' FROM generate_series(1, 2000) n;
INSERT INTO indexed TABLE bare;
--- changes
DELETE FROM bare WHERE ctid IN (SELECT ctid FROM bare LIMIT 900);
UPDATE bare SET note = E'tab\tand \\ and\nline' WHERE n < 150;
DELETE FROM indexed WHERE ctid IN (SELECT ctid FROM indexed WHERE n IS NULL OR n < 20 LIMIT 30);
UPDATE indexed SET n = -n WHERE n > 600;
