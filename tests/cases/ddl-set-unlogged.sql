-- PostgreSQL refuses SET UNLOGGED for a published table, which must not make a bulk load's script fail.
-- on_conflict: ignore
--- setup
CREATE TABLE "Bulk Load" (id int PRIMARY KEY);
CREATE SCHEMA other;
CREATE TABLE other."Bulk Load" (id int PRIMARY KEY);
INSERT INTO "Bulk Load" VALUES (1);
--- changes
ALTER TABLE public."Bulk Load" SET UNLOGGED;
INSERT INTO other."Bulk Load" VALUES (7);
UPDATE "Bulk Load" SET id = 2;
ALTER TABLE "Bulk Load" SET LOGGED;
INSERT INTO "Bulk Load" VALUES (3);
ALTER TABLE "Bulk Load" ADD n int, SET UNLOGGED;
INSERT INTO other."Bulk Load" VALUES (8);
ALTER TABLE "Bulk Load" SET LOGGED;
