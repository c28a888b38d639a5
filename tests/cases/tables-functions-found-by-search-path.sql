-- Functions behind checks, indexes and generated columns call each other without naming their schema.
-- on_conflict: ignore
--- setup
CREATE SCHEMA app;
DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET search_path = app, public', current_database()); END $$;
SET search_path = app, public;
CREATE FUNCTION helper(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT $1 + 1';
CREATE FUNCTION outer_call(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN helper($1); END';
CREATE TABLE counted (id int PRIMARY KEY CHECK (outer_call(id) > 0), next int GENERATED ALWAYS AS (outer_call(id)) STORED);
INSERT INTO counted VALUES (1), (2);
--- changes
INSERT INTO counted VALUES (3);
UPDATE counted SET id = 20 WHERE id = 2;
