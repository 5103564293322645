-- Tables, views and sequences. What stands in double brackets is left out for a table that passes plain.sql.
SELECT 'pg_class'::regclass, c.oid, jsonb_build_object(
    'kind', CASE c.relkind WHEN 'p' THEN 'partitioned' WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized_view'
        WHEN 'S' THEN 'sequence' ELSE CASE c.relpersistence WHEN 'u' THEN 'unlogged' ELSE 'table' END END,
    'schema', (SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace),
    'name', c.relname,
    'columns', CASE WHEN c.relkind <> 'S' THEN ({columns}) END,
    [['definition', CASE c.relkind
        WHEN 'p' THEN 'PARTITION BY ' || pg_get_partkeydef(c.oid)
        WHEN 'r' THEN CASE WHEN c.relam >= 16384 THEN (SELECT format('USING %I', amname) FROM pg_am WHERE oid = c.relam) END
        WHEN 'S' THEN (SELECT format('AS %s ', s.seqtypid::regtype) || {sequence_options}
                       FROM pg_sequence s WHERE seqrelid = c.oid)
        ELSE rtrim(pg_get_viewdef(c.oid), ';') END,
    'columns_ever', CASE WHEN c.relkind = 'p' THEN c.relnatts END,
    'unlogged', nullif(c.relkind = 'S' AND c.relpersistence = 'u', false),
    'options', c.reloptions || (SELECT array_agg('toast.' || option) FROM pg_class toast, unnest(toast.reloptions) option
                                WHERE toast.oid = c.reltoastrelid),]]
    'populated', nullif(c.relkind = 'm' AND c.relispopulated, false),
    'row_security', nullif(c.relrowsecurity, false),
    'force_row_security', nullif(c.relforcerowsecurity, false),
    [['ancestors', CASE WHEN c.relispartition THEN (
        SELECT jsonb_agg((SELECT jsonb_build_object('schema', nspname, 'name', relname)
                          FROM pg_class p JOIN pg_namespace n ON n.oid = p.relnamespace WHERE p.oid = up.id) ORDER BY depth)
        FROM pg_partition_ancestors(c.oid) WITH ORDINALITY up(id, depth) WHERE depth > 1) END,]]
    'replica_identity', CASE WHEN c.relkind IN ('r', 'p') THEN c.relreplident::text END)
FROM pg_class c
WHERE c.oid = $1 AND c.relkind IN ('r', 'p', 'v', 'm', 'S') AND {carried pg_class c.relnamespace}

-- Defaults.
UNION ALL SELECT 'pg_attrdef'::regclass, x.oid, jsonb_build_object(
    'kind', 'default', 'column', adnum, 'definition', 'SET DEFAULT ' || pg_get_expr(adbin, adrelid), 'undo', 'DROP DEFAULT')
FROM pg_attrdef x
WHERE adrelid = $1 AND (SELECT attgenerated = '' FROM pg_attribute WHERE attrelid = adrelid AND attnum = adnum)

-- The sequences of identity columns.
UNION ALL SELECT 'pg_class'::regclass, s.seqrelid, jsonb_build_object(
    'kind', 'identity', 'column', a.attnum, 'name', (SELECT relname FROM pg_class WHERE oid = s.seqrelid),
    'always', a.attidentity = 'a', 'definition', {sequence_options}, 'needs', NULL)
FROM pg_attribute a,
LATERAL (SELECT objid FROM pg_depend WHERE refclassid = 'pg_class'::regclass AND refobjid = $1
         AND refobjsubid = a.attnum AND classid = refclassid AND deptype = 'i' OFFSET 0) d,
LATERAL (SELECT * FROM pg_sequence WHERE seqrelid = d.objid LIMIT 1) s
WHERE a.attrelid = $1 AND a.attidentity <> '' AND NOT a.attisdropped

-- The settings of columns.
[[UNION ALL SELECT NULL, NULL, jsonb_build_object(
    'id', format('%s:%s:%s', setting.name, $1, a.attnum), 'kind', 'setting', 'column', a.attnum,
    'definition', setting.definition, 'undo', setting.undo)
FROM pg_attribute a,
LATERAL (SELECT typstorage FROM pg_type WHERE oid = a.atttypid LIMIT 1) t,
LATERAL (VALUES
    ('storage',
     'SET STORAGE ' || ('{"p":"PLAIN","e":"EXTERNAL","m":"MAIN","x":"EXTENDED"}'::jsonb ->> nullif(a.attstorage, t.typstorage)::text),
     'SET STORAGE ' || ('{"p":"PLAIN","e":"EXTERNAL","m":"MAIN","x":"EXTENDED"}'::jsonb ->> t.typstorage::text)),
    ('compression', 'SET COMPRESSION ' || CASE a.attcompression WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' END,
     'SET COMPRESSION DEFAULT'),
    ('statistics', 'SET STATISTICS ' || nullif(a.attstattarget::int, -1), 'SET STATISTICS -1'),
    ('options', 'SET (' || array_to_string(a.attoptions, ', ') || ')', 'RESET (n_distinct, n_distinct_inherited)')
) setting(name, definition, undo)
WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped AND setting.definition IS NOT NULL]]

-- Indexes, and the constraints that stand on one. An invalid index is one that is being built or has failed.
UNION ALL SELECT coalesce(k.tableoid, x.tableoid)::regclass, coalesce(k.oid, x.oid), jsonb_build_object(
    'kind', CASE WHEN k.oid IS NULL THEN 'index' ELSE 'key' END,
    'name', x.relname,
    'definition', CASE WHEN k.oid IS NULL THEN pg_get_indexdef(x.oid) ELSE pg_get_constraintdef(k.oid) END,
    'options', x.reloptions,
    'index', jsonb_build_object(
        'id', 'pg_class:' || x.oid,
        'build', CASE WHEN k.contype IN ('p', 'u') AND x.relkind = 'i' AND NOT i.indisexclusion THEN pg_get_indexdef(x.oid) END,
        'columns', CASE WHEN i.indexprs IS NULL AND i.indpred IS NULL THEN (i.indkey::int2[])[:i.indnkeyatts - 1] END,
        'unique', i.indisunique, 'primary', i.indisprimary, 'deferrable', NOT i.indimmediate, 'deferred', k.condeferred,
        'identifies', i.indisreplident, 'clustered', i.indisclustered,
        'comment', CASE WHEN k.oid IS NOT NULL THEN (SELECT description FROM pg_description
                                                     WHERE objoid = x.oid AND classoid = x.tableoid) END,
        'parent', CASE WHEN x.relispartition THEN (SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = x.oid) END))
FROM pg_index i
CROSS JOIN LATERAL (SELECT tableoid, oid, relname, relkind, reloptions, relispartition FROM pg_class
                    WHERE oid = i.indexrelid LIMIT 1) x
LEFT JOIN LATERAL (SELECT tableoid, oid, contype, condeferred FROM pg_constraint
                   WHERE conrelid = $1 AND conindid = x.oid AND contype IN ('p', 'u', 'x') LIMIT 1) k ON true
WHERE i.indrelid = $1 AND (i.indisvalid OR x.relkind = 'I')

-- The other constraints. A valid NOT NULL belongs to its column.
[[UNION ALL SELECT 'pg_constraint'::regclass, k.oid, jsonb_build_object(
    'kind', CASE k.contype WHEN 'f' THEN 'foreign_key' ELSE 'check' END,
    'name', k.conname,
    'definition', pg_get_constraintdef(k.oid),
    'not_valid', nullif(NOT k.convalidated, false),
    'only_inherited', nullif(NOT k.conislocal, false),
    'reference', CASE WHEN k.contype = 'f' THEN (
        SELECT jsonb_build_object(
            'columns', k.conkey,
            'parent', jsonb_build_object('schema', nspname, 'name', relname),
            'parent_columns', (SELECT jsonb_agg((SELECT attname FROM pg_attribute WHERE attrelid = p.oid AND attnum = key.id)
                                                ORDER BY place) FROM unnest(k.confkey) WITH ORDINALITY key(id, place)),
            'timing', concat(k.condeferrable, k.condeferred, to_jsonb(k) ->> 'conenforced'))
        FROM pg_class p JOIN pg_namespace n ON n.oid = p.relnamespace WHERE p.oid = k.confrelid) END)
FROM pg_constraint k
WHERE k.conrelid = $1 AND (k.contype IN ('c', 'f') OR k.contype = 'n' AND NOT k.convalidated)
  -- A foreign key to a partitioned table has a hidden copy for each partition.
  AND (k.conparentid = 0 OR (SELECT conrelid <> $1 FROM pg_constraint WHERE oid = k.conparentid))

UNION ALL SELECT 'pg_trigger'::regclass, oid, jsonb_build_object(
    'kind', 'trigger', 'name', tgname, 'definition', pg_get_triggerdef(oid), 'enabled', tgenabled::text)
FROM pg_trigger WHERE tgrelid = $1 AND NOT tgisinternal AND tgparentid = 0 AND tgname !~ {own_name}

UNION ALL SELECT 'pg_rewrite'::regclass, oid, jsonb_build_object(
    'kind', 'rule', 'name', rulename, 'definition', rtrim(pg_get_ruledef(oid), ';'), 'enabled', ev_enabled::text)
FROM pg_rewrite WHERE ev_class = $1 AND rulename <> '_RETURN'

UNION ALL SELECT 'pg_policy'::regclass, oid, jsonb_build_object(
    'kind', 'policy', 'name', polname, 'restricted', NOT polpermissive,
    'arguments', CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
    'roles', (SELECT jsonb_agg(pg_get_userbyid(role) ORDER BY place)
              FROM unnest(polroles) WITH ORDINALITY r(role, place) WHERE role <> 0),
    'definition', concat(' USING (' || pg_get_expr(polqual, polrelid) || ')',
                         ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')'))
FROM pg_policy WHERE polrelid = $1

UNION ALL SELECT 'pg_statistic_ext'::regclass, oid, jsonb_build_object(
    'kind', 'statistics', 'schema', (SELECT nspname FROM pg_namespace WHERE oid = stxnamespace), 'name', stxname,
    'definition', pg_get_statisticsobjdef(oid), 'options', CASE WHEN stxstattarget >= 0 THEN ARRAY[stxstattarget::text] END)
FROM pg_statistic_ext WHERE stxrelid = $1

-- What ties the relation to another object.
UNION ALL SELECT NULL, NULL, jsonb_build_object(
    'id', format('link:%s:%s', $1, inhparent), 'parent', 'pg_class:' || inhparent,
    'kind', CASE WHEN c.relispartition THEN 'partition' ELSE 'inheritance' END,
    'place', inhseqno, 'definition', pg_get_expr(c.relpartbound, 0))
FROM pg_inherits, pg_class c WHERE inhrelid = $1 AND c.oid = $1

UNION ALL SELECT NULL, NULL, jsonb_build_object('id', 'typed:' || $1, 'kind', 'typed', 'parent', 'pg_type:' || reloftype)
FROM pg_class WHERE oid = $1 AND reloftype <> 0

UNION ALL SELECT NULL, NULL, jsonb_build_object(
    'id', format('owner:%s:%s:%s', $1, refobjid, refobjsubid), 'kind', 'owned_by', 'parent', 'pg_class:' || refobjid,
    'needs', jsonb_build_array(jsonb_build_array('pg_class:' || refobjid, refobjsubid)))
FROM pg_depend
WHERE classid = 'pg_class'::regclass AND objid = $1 AND objsubid = 0 AND refclassid = classid AND refobjsubid > 0
  AND deptype = 'a']]
