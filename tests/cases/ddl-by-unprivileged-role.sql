-- An ordinary role's DDL must keep working on the source once capture is installed, and its tables arrive
-- whether or not that role exists on the target.
-- schemas differ: the target lacks the owner.
-- on_conflict: force
--- setup
DO $$ BEGIN CREATE ROLE corpus_app_role; EXCEPTION WHEN duplicate_object OR unique_violation THEN NULL; END $$;
CREATE SCHEMA app AUTHORIZATION corpus_app_role;
SET ROLE corpus_app_role;
CREATE TABLE app.task (id int PRIMARY KEY);
INSERT INTO app.task VALUES (1);
RESET ROLE;
--- changes
SET ROLE corpus_app_role;
ALTER TABLE app.task ADD done boolean DEFAULT false;
CREATE TABLE app.step (id int PRIMARY KEY, note text);
INSERT INTO app.step VALUES (1, 'made by the role');
CREATE TABLE app.scratch (id int PRIMARY KEY);
DROP TABLE app.scratch;
UPDATE app.task SET done = true;
RESET ROLE;
