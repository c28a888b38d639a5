-- A stream's report has the rows that diffs have found differing, by table.
UPDATE leases SET report = report || jsonb_build_object('verified', jsonb_build_object('rows', (
        SELECT jsonb_object_agg(counts ->> 'table', (counts ->> 'inserts')::bigint + (counts ->> 'updates')::bigint + (counts ->> 'deletes')::bigint)
        FROM json_array_elements(outcome::json #> '{Ok,tables}') counts)))
FROM comparisons
WHERE service = 'apply' AND work = stream AND remaining > 0
    AND number IN (SELECT max(number) FROM comparisons WHERE remaining IS NOT NULL GROUP BY stream);

-- What each site's database has uploaded. It outlasts the subscription and the source's own count.
CREATE TABLE site_uploads (
    copy text PRIMARY KEY,
    received bigint NOT NULL,
    -- Those that the site may not have heard of.
    rejections jsonb NOT NULL DEFAULT '[]'
);
