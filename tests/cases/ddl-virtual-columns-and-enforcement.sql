-- PostgreSQL refuses a new expression for a virtual column while its table is published.
-- needs: 18
--- setup
CREATE TABLE a (id int PRIMARY KEY, v int, g int GENERATED ALWAYS AS (v * 2) VIRTUAL);
CREATE TABLE b (id int PRIMARY KEY, a int CONSTRAINT f REFERENCES a NOT ENFORCED, v int);
INSERT INTO a VALUES (1, 1);
INSERT INTO b VALUES (1, 1, NULL);
--- changes
ALTER TABLE a ALTER g SET EXPRESSION AS (v * 4);
INSERT INTO a VALUES (2, 2);
ALTER TABLE b ALTER CONSTRAINT f ENFORCED;
ALTER TABLE b ADD CONSTRAINT nn NOT NULL v NOT VALID;
ALTER TABLE b ALTER id TYPE bigint;
--- check
TABLE a ORDER BY id;
