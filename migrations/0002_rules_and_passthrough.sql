ALTER TABLE streams ADD shaping jsonb NOT NULL DEFAULT '{}';

-- SQL that operators have sent down a stream. Numbers rise within each capture.
CREATE TABLE passthroughs (
    stream text REFERENCES streams ON DELETE CASCADE,
    number bigint,
    sql jsonb NOT NULL,
    requested_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    signalled boolean NOT NULL DEFAULT false,
    -- Written before the destination commits, and true once the stream has passed it.
    outcome jsonb,
    PRIMARY KEY (stream, number)
);
