-- A session's own settings, temporary objects and look-alike functions neither break a migration nor change what it means.
-- on_conflict: ignore
--- setup
CREATE TABLE visit (id int PRIMARY KEY);
CREATE INDEX visit_again ON visit (id);
INSERT INTO visit VALUES (1);
CREATE SCHEMA trap;
CREATE FUNCTION trap.format_type(oid, int) RETURNS text LANGUAGE sql RETURN 'broken';
--- changes
SET search_path = trap, pg_catalog, public;
SET DateStyle = 'SQL, DMY';
SET extra_float_digits = -10;
SET quote_all_identifiers = on;
SET session_replication_role = replica;
SET default_transaction_isolation = 'repeatable read';
CREATE TEMP TABLE pg_class (n int PRIMARY KEY);
CREATE TEMP VIEW passing AS TABLE visit;
DROP VIEW passing;
ALTER TABLE visit ADD day date DEFAULT '02/03/2026', ADD share float8 DEFAULT 0.123456789012, ADD corner box DEFAULT '(1,1),(0,0)' \; CREATE TABLE second (n int) \; INSERT INTO second VALUES (1);
REINDEX INDEX CONCURRENTLY visit_again;
DROP INDEX visit_again;
VACUUM FULL visit;
CREATE SCHEMA whole CREATE TABLE part (id serial PRIMARY KEY) CREATE VIEW shown AS TABLE part CREATE INDEX ON part (id);
INSERT INTO whole.part DEFAULT VALUES;
