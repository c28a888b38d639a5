-- One row: which member this database is. `terms` has the group's patterns and counters.
CREATE TABLE millrace.peer (
    objects text NOT NULL, group_id text NOT NULL, member int NOT NULL, remainder int NOT NULL, terms jsonb NOT NULL,
    is_seeded boolean NOT NULL, floor int8 NOT NULL DEFAULT 0, announced int8 NOT NULL DEFAULT 0,
    -- For each other member, the last of its schema changes that a load has brought.
    schema_cuts jsonb NOT NULL DEFAULT '{}');

-- No write is stamped at or before this. Unlike a row, it is the same under every snapshot.
CREATE SEQUENCE millrace.peer_promise MINVALUE 0;
SELECT setval('millrace.peer_promise', 0);

-- The version of each key that has been written lately. Where no row has that key, it is a tombstone.
CREATE TABLE millrace.peer_versions (
    relation oid, key text COLLATE "C", stamp int8 NOT NULL, version int8[] NOT NULL, state "char" NOT NULL,
    -- For counters: the version and the values of the row's insert, and its last values if it is gone.
    born int8[], base jsonb, kept jsonb,
    -- When a conflict last touched it.
    noted int8,
    PRIMARY KEY (relation, key));

-- The streams to this member: how far each has come, without and with the tables that it is loading, and how far its own
-- member had come with the others' then.
CREATE TABLE millrace.peer_streams (
    stream text PRIMARY KEY, name text NOT NULL, member int NOT NULL, passed jsonb, applied jsonb, seen jsonb NOT NULL DEFAULT '{}');

-- The tables that have been loaded, with how far the load had each member's changes. `loader` is set meanwhile,
-- and until rows and indexes are in it holds up the other streams' changes to that table.
CREATE TABLE millrace.peer_loads (relation oid PRIMARY KEY, loader text, holds boolean NOT NULL, cuts jsonb NOT NULL DEFAULT '{}');

-- Tables that were rewritten here at `lsn`, and that the member at the other end of `stream` has yet to load.
CREATE TABLE millrace.peer_rewrites (stream text NOT NULL, relation oid NOT NULL, lsn pg_lsn NOT NULL);

-- What a stream's names stand for here, so that rows which were on their way still fit after a rename.
CREATE TABLE millrace.peer_names (
    stream text, table_id int8, name text, relation oid NOT NULL, number int2 NOT NULL, PRIMARY KEY (stream, table_id, name))
