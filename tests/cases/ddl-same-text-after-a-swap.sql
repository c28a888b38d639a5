-- Once names have been swapped, an object that is defined again in the same words means something else.
--- setup
CREATE TABLE a (id int PRIMARY KEY, x int, y int);
INSERT INTO a VALUES (1, 1, 2);
CREATE UNIQUE INDEX ix ON a (x);
CREATE VIEW v AS SELECT id FROM a;
CREATE POLICY p ON a USING (x > 0);
--- changes
REINDEX INDEX CONCURRENTLY ix;
ALTER INDEX ix RENAME TO iy;
ALTER TABLE a RENAME x TO z;
ALTER TABLE a RENAME y TO x;
ALTER POLICY p ON a USING (x > 0);
ALTER TABLE a RENAME TO a_old;
CREATE TABLE a (id int PRIMARY KEY);
INSERT INTO a VALUES (2);
CREATE OR REPLACE VIEW v AS SELECT id FROM a;
--- check
TABLE v;
