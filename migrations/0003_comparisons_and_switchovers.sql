-- Diffs, repairs and loads of some rows. Apply carries them out in the order of their numbers.
CREATE TABLE comparisons (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    stream text NOT NULL REFERENCES streams ON DELETE CASCADE,
    asked jsonb NOT NULL,
    outcome text,
    -- The rows that it has left differing, if it was of all rows.
    remaining bigint,
    ended_at timestamptz
);

-- What apply tells capture during a comparison.
CREATE TABLE exchanges (
    stream text PRIMARY KEY REFERENCES streams ON DELETE CASCADE,
    round bigint GENERATED ALWAYS AS IDENTITY,
    ask jsonb NOT NULL,
    differing jsonb,
    taken bigint NOT NULL DEFAULT 0,
    seen_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- One that is done keeps its stream from being made again.
CREATE TABLE switchovers (body jsonb NOT NULL);
