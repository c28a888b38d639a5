-- Every kind of object that a first load creates.
CREATE SCHEMA shop;
CREATE SCHEMA empty;
CREATE SCHEMA tools;
CREATE EXTENSION citext SCHEMA tools;
CREATE EXTENSION hstore;
CREATE EXTENSION btree_gist;
CREATE COLLATION shop.bytewise (LC_COLLATE = 'C', LC_CTYPE = 'C');
CREATE TYPE shop.unused AS ENUM ('never');
CREATE TYPE shop.size AS ENUM ('s', 'm', 'l');
CREATE FUNCTION twice(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT 2 * $1';
CREATE FUNCTION shop.is_small(n int) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN twice(n) < 1000; END';
CREATE FUNCTION shop.fold(text) RETURNS text LANGUAGE sql IMMUTABLE RETURN lower($1);
CREATE DOMAIN shop.stock AS int DEFAULT 1 NOT NULL CHECK (shop.is_small(VALUE));
CREATE DOMAIN shop.note AS text COLLATE shop.bytewise;
CREATE TYPE shop.box AS (size shop.size, label text COLLATE shop.bytewise, held shop.stock[]);
CREATE TYPE shop.weight_range AS RANGE (SUBTYPE = float8, SUBTYPE_DIFF = float8mi);
CREATE SEQUENCE shop.order_number AS int START 100 INCREMENT 5;

CREATE TABLE shop.product (
    sku tools.citext PRIMARY KEY,
    gone int,
    id bigint GENERATED ALWAYS AS IDENTITY (START 10) UNIQUE,
    position serial,
    name text COLLATE shop.bytewise NOT NULL CHECK (name <> ''),
    folded text GENERATED ALWAYS AS (shop.fold(name)) STORED,
    stock shop.stock, note shop.note, box shop.box, tags hstore,
    weight shop.weight_range, weights shop.weight_multirange,
    EXCLUDE USING gist (position WITH =, weight WITH &&)
) WITH (fillfactor = 80);
ALTER TABLE shop.product DROP gone;
CREATE INDEX ON shop.product (shop.fold(name)) INCLUDE (stock) WHERE stock > 0;
INSERT INTO shop.product (sku, name, note, box, weight, weights) VALUES ('a-1', 'Elm', 'old', '(m,x,"{1,2}")', '[1,2)', '{[1,2),[3,4)}');
ALTER TABLE shop.product ADD CONSTRAINT newer CHECK (name <> 'Elm' OR tags IS NOT NULL) NOT VALID;
ALTER DOMAIN shop.note ADD CONSTRAINT long_enough CHECK (length(VALUE) <> 2) NOT VALID;

CREATE TABLE shop.sale (
    number int DEFAULT nextval('shop.order_number'), year int CHECK (year > 0), sku tools.citext REFERENCES shop.product,
    PRIMARY KEY (number, year)
) PARTITION BY LIST (year);
CREATE TABLE shop.sale_2025 PARTITION OF shop.sale FOR VALUES IN (2025);
CREATE TABLE shop.sale_rest PARTITION OF shop.sale DEFAULT;
CREATE INDEX ON shop.sale (sku);
CREATE TABLE shop.refund (number int, year int, sold shop.sale, PRIMARY KEY (number), FOREIGN KEY (number, year) REFERENCES shop.sale DEFERRABLE);
INSERT INTO shop.sale (year, sku) VALUES (2025, 'a-1'), (2026, 'A-1');
INSERT INTO shop.refund SELECT number, year, sale FROM shop.sale;

CREATE TABLE shop.animal (id int PRIMARY KEY, legs int NOT NULL DEFAULT 4 CHECK (legs >= 0));
CREATE TABLE shop.dog (breed text) INHERITS (shop.animal);
ALTER TABLE shop.animal ADD colour text;
INSERT INTO shop.dog VALUES (1, 4, 'pug', 'fawn');
CREATE TYPE shop.point AS (x int, y int);
CREATE TABLE shop.spot OF shop.point (PRIMARY KEY (x));
CREATE TABLE shop.tuned (id int NOT NULL, body text, seen int) WITH (toast.autovacuum_enabled = false);
CREATE UNIQUE INDEX tuned_id ON shop.tuned (id) WITH (fillfactor = 70);
ALTER TABLE shop.tuned REPLICA IDENTITY USING INDEX tuned_id, CLUSTER ON tuned_id, ALTER body SET STORAGE EXTERNAL,
    ALTER body SET COMPRESSION pglz, ALTER seen SET STATISTICS 50, ALTER seen SET (n_distinct = 5);
CREATE STATISTICS shop.tuned_pairs ON id, seen FROM shop.tuned;
CREATE TEXT SEARCH DICTIONARY shop.plain (TEMPLATE = simple, STOPWORDS = english);
CREATE TEXT SEARCH CONFIGURATION shop.words (COPY = simple);
ALTER TEXT SEARCH CONFIGURATION shop.words ALTER MAPPING FOR asciiword WITH shop.plain;

CREATE VIEW shop.stocked WITH (security_barrier) AS SELECT sku, name FROM shop.product WHERE stock > 0 WITH CHECK OPTION;
CREATE VIEW shop.grouped AS SELECT p.sku, p.name, count(*) FROM shop.product p GROUP BY p.sku;
ALTER VIEW shop.stocked ALTER name SET DEFAULT 'unnamed';
CREATE MATERIALIZED VIEW shop.yearly AS SELECT year, count(*) AS sales FROM shop.sale GROUP BY year;
CREATE UNIQUE INDEX ON shop.yearly (year);
CREATE VIEW shop.busy_years AS SELECT year FROM shop.yearly WHERE sales > 0;
CREATE MATERIALIZED VIEW shop.all_time AS SELECT count(*) AS years FROM shop.busy_years;
CREATE MATERIALIZED VIEW shop.never_filled AS SELECT 1 AS one WITH NO DATA;
CREATE FUNCTION shop.best(out sku text) LANGUAGE sql BEGIN ATOMIC SELECT name FROM shop.stocked LIMIT 1; END;
CREATE FUNCTION shop.products() RETURNS SETOF shop.product LANGUAGE sql SECURITY DEFINER SET search_path = shop AS 'TABLE product';
CREATE PROCEDURE shop.restock(INOUT amount int DEFAULT 5) LANGUAGE plpgsql AS $$ BEGIN UPDATE shop.product SET stock = amount; END $$;

CREATE TABLE shop.audit (id serial PRIMARY KEY, what text);
CREATE FUNCTION shop.note_it() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO shop.audit (what) VALUES (TG_OP); RETURN NEW; END';
CREATE TRIGGER noted AFTER INSERT OR UPDATE OF name ON shop.product FOR EACH ROW EXECUTE FUNCTION shop.note_it('x');
CREATE TRIGGER noted AFTER INSERT ON shop.sale FOR EACH ROW EXECUTE FUNCTION shop.note_it();
CREATE CONSTRAINT TRIGGER late AFTER UPDATE ON shop.tuned DEFERRABLE FOR EACH ROW EXECUTE FUNCTION shop.note_it();
CREATE TRIGGER resting AFTER DELETE ON shop.tuned EXECUTE FUNCTION shop.note_it();
ALTER TABLE shop.tuned DISABLE TRIGGER resting;
CREATE TRIGGER instead INSTEAD OF INSERT ON shop.grouped FOR EACH ROW EXECUTE FUNCTION shop.note_it();
CREATE RULE echoed AS ON INSERT TO shop.spot DO ALSO INSERT INTO shop.audit (what) VALUES ('spot');

ALTER TABLE shop.refund ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY recent ON shop.refund FOR UPDATE TO pg_monitor, pg_signal_backend USING (year > 2000) WITH CHECK (EXISTS (SELECT FROM shop.product));
CREATE POLICY "Anyone's" ON shop.refund AS RESTRICTIVE USING (true);

ALTER TABLE shop.audit OWNER TO pg_monitor;
ALTER FUNCTION shop.fold OWNER TO pg_signal_backend;
ALTER TYPE shop.size OWNER TO pg_monitor;
ALTER SCHEMA empty OWNER TO pg_monitor;
GRANT USAGE ON SCHEMA shop, public TO pg_monitor;
GRANT SELECT, UPDATE (name) ON shop.product, shop.stocked TO pg_monitor WITH GRANT OPTION;
GRANT USAGE ON SEQUENCE shop.order_number, shop.product_id_seq TO PUBLIC;
REVOKE EXECUTE ON PROCEDURE shop.restock FROM PUBLIC;
REVOKE USAGE ON TYPE shop.unused FROM PUBLIC;
REVOKE TRUNCATE ON shop.audit FROM pg_monitor;
ALTER DEFAULT PRIVILEGES IN SCHEMA shop GRANT SELECT ON TABLES TO pg_read_all_stats;
ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;

COMMENT ON SCHEMA shop IS 'It''s a \ shop; --';
COMMENT ON TABLE shop.product IS 'things';
COMMENT ON COLUMN shop.product.name IS 'as printed';
COMMENT ON COLUMN shop.box.label IS 'stuck on';
COMMENT ON COLUMN shop.stocked.sku IS 'seen through';
COMMENT ON CONSTRAINT product_pkey ON shop.product IS 'the key';
COMMENT ON CONSTRAINT long_enough ON DOMAIN shop.note IS 'not two';
COMMENT ON INDEX shop.tuned_id IS 'the identity';
COMMENT ON MATERIALIZED VIEW shop.yearly IS 'by year';
COMMENT ON PROCEDURE shop.restock IS 'fills';
COMMENT ON TRIGGER noted ON shop.product IS 'audits';
COMMENT ON POLICY recent ON shop.refund IS 'this century';
COMMENT ON DOMAIN shop.stock IS 'a count';
COMMENT ON SEQUENCE shop.order_number IS 'fives';
