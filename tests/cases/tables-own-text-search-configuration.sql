-- A generated column and an index need a text search configuration, and that a dictionary from an extension.
-- on_conflict: force
--- setup
CREATE EXTENSION unaccent;
CREATE TEXT SEARCH DICTIONARY plain_words (TEMPLATE = simple, STOPWORDS = french);
CREATE TEXT SEARCH CONFIGURATION fr (COPY = french);
ALTER TEXT SEARCH CONFIGURATION fr ALTER MAPPING FOR word, asciiword WITH unaccent, plain_words;
CREATE TABLE letter (id int PRIMARY KEY, body text, words tsvector GENERATED ALWAYS AS (to_tsvector('fr', body)) STORED);
CREATE INDEX ON letter USING gin (to_tsvector('fr', body));
INSERT INTO letter VALUES (1, 'les hotels de la mer');
--- changes
INSERT INTO letter VALUES (2, 'un chat et des chiens');
