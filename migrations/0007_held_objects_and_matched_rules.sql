-- By subscription: the new tables and columns that the router holds back.
ALTER TABLE captures ADD held jsonb NOT NULL DEFAULT '{}';

-- By subscription: the patterns of the rules that have matched a table. Those in force so far count as such, since
-- their tables may have been renamed or dropped.
ALTER TABLE captures ADD matched_rules jsonb NOT NULL DEFAULT '{}';
UPDATE captures SET matched_rules = coalesce((
    SELECT jsonb_object_agg(subscription, ARRAY(SELECT jsonb_object_keys(shaping -> 'rules')))
    FROM streams WHERE capture = captures.id AND NOT ending), '{}');
