-- PostgreSQL 18 would give a NOT NULL constraint the name that this check has.
-- on_conflict: ignore
--- setup
CREATE TABLE account (email text, CONSTRAINT account_email_not_null CHECK (email IS NOT NULL));
ALTER TABLE account ALTER email SET NOT NULL;
INSERT INTO account VALUES ('a@example.org');
--- changes
INSERT INTO account VALUES ('b@example.org');
