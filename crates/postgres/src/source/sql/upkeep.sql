-- Keeps the control table in step with the catalogs. The event triggers and the sweep both go through `tend`.

-- What tells whether a table's rows still follow from its logged changes. It takes no lock.
CREATE OR REPLACE FUNCTION {home}.shape(rel oid) RETURNS jsonb LANGUAGE plpgsql STABLE AS $body$
BEGIN
    RETURN (
        SELECT jsonb_build_object(
            'name', jsonb_build_array((SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace), c.relname),
            'columns', a.columns, 'stamp', a.stamp, 'file', c.relfilenode, 'membership', {home}.membership(rel))
        FROM pg_class c, (
            SELECT jsonb_agg(jsonb_build_array(attnum, attname, atttypid, atttypmod, attgenerated) ORDER BY attnum),
                   sum(xmin::text::int8)
            FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped
        ) a(columns, stamp)
        WHERE c.oid = rel);
END $body$;

-- TRUNCATE and VACUUM FULL make a new file too, but only a rewrite by ALTER TABLE also touches a column's catalog row.
CREATE OR REPLACE FUNCTION {home}.reshaped(before jsonb, after jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE AS $body$
    SELECT before -> 'columns' IS DISTINCT FROM after -> 'columns'
        OR before -> 'file' <> after -> 'file' AND before -> 'stamp' <> after -> 'stamp'
$body$;

-- The state of our event triggers, or NULL unless all of them fire.
CREATE OR REPLACE FUNCTION {home}.triggers() RETURNS text LANGUAGE plpgsql STABLE AS $body$
BEGIN
    RETURN (SELECT sum(xmin::text::int8) FROM pg_event_trigger
            WHERE evtname IN ('{home}_start', '{home}_rewrite', '{home}_drop', '{home}_end') AND evtenabled = 'A'
            HAVING count(*) = 4 {triggers_on});
END $body$;

CREATE OR REPLACE FUNCTION {home}.doubt(class oid, id oid, why text DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $body$
BEGIN
    INSERT INTO {home}.control (catalog, object, doubt, reason) VALUES (class, id, true, why);
END $body$;

CREATE OR REPLACE FUNCTION {home}.latest(class oid, id oid) RETURNS SETOF {home}.control LANGUAGE sql STABLE AS $body$
    SELECT * FROM {home}.control WHERE catalog = class AND object = id AND NOT doubt ORDER BY number DESC LIMIT 1
$body$;

-- Renaming a type describes the tables that use it, with no lock on them, as that could deadlock the application.
-- Such a row can commit after a newer one, and so take a column away from the destination.
CREATE OR REPLACE FUNCTION {home}.crossed(rel oid) RETURNS boolean LANGUAGE plpgsql STABLE AS $body$
BEGIN
    RETURN (
        WITH own AS (SELECT number, follows, shape -> 'columns' AS columns FROM {home}.control
                     WHERE catalog = 'pg_class'::regclass AND object = rel AND NOT doubt)
        SELECT EXISTS (SELECT FROM own unseen JOIN own later ON later.number > unseen.number AND later.columns <> unseen.columns
                       WHERE unseen.number NOT IN (SELECT follows FROM own WHERE follows IS NOT NULL)));
END $body$;

-- Whether the values of an enum, or of a composite or row type, are written in another way after a change to it.
CREATE OR REPLACE FUNCTION {home}.is_respelled(before jsonb, after jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE AS $body$
    SELECT NOT jsonb_path_query_array(after, '$.items[0].labels[*]') @> jsonb_path_query_array(before, '$.items[0].labels[*]')
        OR jsonb_path_query_array(after, '$.items[0].columns[*].id') <> jsonb_path_query_array(before, '$.items[0].columns[*].id')
$body$;

-- The tables whose columns hold values of a type, also inside arrays, domains, ranges and other rows.
CREATE OR REPLACE FUNCTION {home}.holders(held oid) RETURNS SETOF oid LANGUAGE plpgsql STABLE AS $body$
BEGIN
    RETURN QUERY
        WITH RECURSIVE around(type) AS (
            SELECT held
            UNION SELECT CASE WHEN d.objsubid > 0 THEN (SELECT reltype FROM pg_class WHERE oid = d.objid) ELSE d.objid END
            FROM around, LATERAL (SELECT * FROM pg_depend WHERE refclassid = 'pg_type'::regclass AND refobjid = type OFFSET 0) d
            WHERE d.classid = 'pg_type'::regclass OR d.objsubid > 0
        )
        SELECT c.oid FROM around, LATERAL (SELECT typrelid FROM pg_type WHERE oid = type LIMIT 1) t,
            LATERAL (SELECT oid FROM pg_class WHERE oid = t.typrelid AND relkind = 'r' LIMIT 1) c
        WHERE type <> held ORDER BY 1;
END $body$;

-- Publishes an object if it is a table, and records its definition if that changed. Gives the new row's number.
-- `occasion` is created, changed or refreshed in an event trigger. In a sweep it is swept, or resent to record it anyway.
-- `respelled` says that a type in the table's columns now writes its values in another way.
CREATE OR REPLACE FUNCTION {home}.tend(class oid, id oid, occasion text, respelled boolean DEFAULT false) RETURNS bigint
LANGUAGE plpgsql AS $body$
DECLARE
    last {home}.control;
    next {home}.control;
    in_sweep boolean := occasion IN ('swept', 'resent');
    is_new boolean;
    images boolean;
    is_table boolean := true;
    own {home}.identities;
BEGIN
    SELECT * INTO last FROM {home}.latest(class, id);
    is_new := occasion = 'created' AND last.description IS NULL;
    IF class = 'pg_class'::regclass THEN
        images := {home}.wanted(id);
    END IF;
    IF NOT images AND last.number IS NULL AND (is_new OR in_sweep) THEN
        next.number := {home}.admit(id, is_new, in_sweep);
        IF next.number IS NOT NULL THEN
            RETURN next.number;
        END IF;
    ELSIF images IS NULL THEN
        is_table := class = 'pg_class'::regclass AND (SELECT relkind = 'r' FROM pg_class WHERE oid = id);
    END IF;
    IF is_table THEN
        IF images IS NULL AND last.description IS NULL THEN
            RETURN NULL;
        END IF;
        next.obstacle := {home}.publish(id, images, is_new, in_sweep);
        next.shape := {home}.shape(id);
    END IF;
    next.description := CASE class WHEN 'pg_class'::regclass THEN {home}.describe_relation(id) ELSE {home}.describe_any(class, id) END;

    IF next.description IS NULL THEN
        IF last.number IS NULL OR last.description IS NULL AND occasion <> 'resent' THEN
            RETURN NULL;
        END IF;
        DELETE FROM {home}.identities WHERE relation = id AND last.shape IS NOT NULL;
        SELECT last.shape, coalesce(last.label, main ->> 'kind' || ' ' || concat_ws('.', main ->> 'schema', main ->> 'name'))
        INTO next.shape, next.label FROM (SELECT last.description -> 'items' -> 0) m(main);
    ELSIF next.shape IS NOT NULL THEN
        -- After DROP EXPRESSION a column has values that only a PostgreSQL destination has computed too.
        IF last.shape -> 'columns' <> next.shape -> 'columns' THEN
            respelled := respelled OR EXISTS (
                SELECT FROM jsonb_array_elements(last.shape -> 'columns') was, jsonb_array_elements(next.shape -> 'columns') now
                WHERE now -> 0 = was -> 0 AND was ->> 4 = 's' AND now ->> 4 = '');
        END IF;
        IF respelled OR last.description ? 'respellings' THEN
            next.description := next.description
                || jsonb_build_object('respellings', coalesce((last.description ->> 'respellings')::int, 0) + respelled::int);
        END IF;
        IF {can_send_generated} AND next.shape -> 'columns' @? '$[*][4] ? (@ == "s")' THEN
            next.description := next.description || '{"sends_generated": true}';
        END IF;
        IF next.description -> 'items' -> 0 ->> 'replica_identity' = 'f' THEN
            SELECT * INTO own FROM {home}.identities WHERE relation = id;
            next.description := next.description || jsonb_strip_nulls(
                jsonb_build_object('identity_before', own.identity::text, 'identity_index_before', own.index));
        END IF;
        IF next.obstacle IS NOT NULL THEN
            NULL;
        ELSIF last.description IS NULL OR last.obstacle IS NOT NULL THEN
            IF NOT is_new OR pg_relation_size(id) > 0 THEN
                next.reason := 'it had rows before it was published';
            END IF;
        ELSE
            next.reason := CASE
                WHEN last.shape -> 'membership' <> next.shape -> 'membership' THEN 'it was out of the publication for a time'
                WHEN in_sweep AND {home}.reshaped(last.shape, next.shape) THEN 'its columns were changed or rewritten'
                WHEN occasion = 'resent' AND {home}.crossed(id) THEN 'two changes to its definition crossed'
                ELSE (SELECT max(reason) FROM {home}.control
                      WHERE catalog = class AND object = id AND number > last.number) END;
            next.lost := next.reason IS NOT NULL AND {home}.triggers() IS NULL;
        END IF;
    END IF;

    IF occasion = 'refreshed' THEN
        next.description := next.description || '{"refreshed": true}';
    ELSIF occasion <> 'resent' AND next.reason IS NULL AND (next.description, next.shape, next.obstacle)
        IS NOT DISTINCT FROM (last.description - 'refreshed', last.shape, last.obstacle)
    THEN
        RETURN NULL;
    END IF;
    INSERT INTO {home}.control (catalog, object, description, label, shape, obstacle, reason, lost, follows, settled)
    VALUES (class, id, next.description, next.label, next.shape, next.obstacle, next.reason, next.lost IS TRUE, last.number,
            in_sweep AND NOT respelled OR is_new AND current_setting('transaction_isolation') = 'read committed')
    RETURNING number INTO next.number;
    IF last.description IS NOT NULL AND {home}.is_respelled(last.description, next.description) THEN
        PERFORM {home}.tend('pg_class'::regclass, holder, CASE WHEN in_sweep THEN 'swept' ELSE 'changed' END, true)
        FROM {home}.holders(CASE class WHEN 'pg_type'::regclass THEN id ELSE (SELECT reltype FROM pg_class WHERE oid = id) END) holder;
    END IF;
    RETURN next.number;
END $body$;

-- Tends one object in a sweep, and deletes its older rows. A failure leaves a doubt for the next sweep. It is
-- `blocking` if it concerns a selected table whose recorded definition is missing or wrong.
CREATE OR REPLACE FUNCTION {home}.revisit(class oid, id oid, suspected boolean, OUT failure text, OUT blocking boolean)
LANGUAGE plpgsql {settings} SET lock_timeout = '50ms' AS $body$
DECLARE
    older bigint[];
    all_settled boolean;
    recorded bigint;
BEGIN
    -- One sweep at a time, and no change of columns until this one commits.
    LOCK TABLE {home}.settings IN EXCLUSIVE MODE;
    IF class = 'pg_class'::regclass AND (SELECT relkind IN ('r', 'p') AND has_table_privilege(oid, 'SELECT')
        AND has_schema_privilege(relnamespace, 'USAGE') FROM pg_class WHERE oid = id)
    THEN
        EXECUTE format('LOCK TABLE ONLY %s IN ACCESS SHARE MODE', id::regclass);
    END IF;
    SELECT array_agg(number), bool_and(settled) INTO older, all_settled
    FROM {home}.control WHERE catalog = class AND object = id;
    recorded := {home}.tend(class, id, CASE WHEN suspected OR NOT all_settled THEN 'resent' ELSE 'swept' END);
    IF older IS NOT NULL AND (recorded IS NOT NULL OR NOT all_settled) THEN
        DELETE FROM {home}.control
        WHERE catalog = class AND object = id AND (number = ANY (older) OR number = recorded AND description IS NULL);
    END IF;
EXCEPTION WHEN OTHERS THEN
    PERFORM {home}.doubt(class, id)
    WHERE NOT EXISTS (SELECT FROM {home}.control WHERE catalog = class AND object = id AND NOT settled);
    blocking := class = 'pg_class'::regclass AND {home}.wanted(id) IS NOT NULL
        AND {home}.shape(id) IS DISTINCT FROM (SELECT shape FROM {home}.latest(class, id));
    IF blocking OR SQLSTATE <> '55P03' THEN
        failure := concat((pg_identify_object(class, id, 0)).identity, ': ',
                          CASE SQLSTATE WHEN '55P03' THEN 'another session holds a lock on it' ELSE SQLERRM END);
    END IF;
END $body$;

-- Changes whenever a definition does. Temporary tables do not count.
CREATE OR REPLACE FUNCTION {home}.catalog_digest() RETURNS text LANGUAGE plpgsql STABLE AS $body$
BEGIN
    RETURN (
        WITH rel AS (SELECT oid, xmin FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't' AND relkind <> 't')
        SELECT count(*) || '/' || sum(hashtext(xmin::text)) FROM (
            SELECT xmin FROM rel
            UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid >= 16384 AND attnum > 0 AND attrelid IN (SELECT oid FROM rel)
            UNION ALL SELECT xmin FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM rel)
            UNION ALL SELECT xmin FROM pg_index WHERE indrelid IN (SELECT oid FROM rel)
            UNION ALL SELECT xmin FROM pg_sequence WHERE seqrelid IN (SELECT oid FROM rel)
            UNION ALL SELECT xmin FROM pg_constraint WHERE oid >= 16384 AND (conrelid = 0 OR conrelid IN (SELECT oid FROM rel))
            UNION ALL SELECT xmin FROM pg_type WHERE oid >= 16384 AND typrelid = 0 AND typarray <> 0
            UNION ALL SELECT xmin FROM pg_description WHERE objoid >= 16384
            UNION ALL SELECT xmin FROM pg_proc WHERE oid >= 16384
            UNION ALL SELECT xmin FROM pg_rewrite WHERE oid >= 16384
            UNION ALL SELECT xmin FROM pg_operator WHERE oid >= 16384
            UNION ALL SELECT xmin FROM pg_collation WHERE oid >= 16384
            UNION ALL SELECT xmin FROM pg_cast WHERE oid >= 16384
            UNION ALL SELECT xmin FROM pg_ts_dict WHERE oid >= 16384
            UNION ALL SELECT xmin FROM pg_ts_config_map WHERE mapcfg >= 16384
            UNION ALL SELECT xmin FROM pg_namespace WHERE nspname !~ '^pg_'
            UNION ALL SELECT xmin FROM pg_enum
            UNION ALL SELECT xmin FROM pg_extension
            UNION ALL SELECT xmin FROM pg_inherits
            UNION ALL SELECT xmin FROM pg_policy
            UNION ALL SELECT xmin FROM pg_statistic_ext
            UNION ALL SELECT xmin FROM pg_trigger
            UNION ALL SELECT xmin FROM pg_publication_rel
        ) everything);
END $body$;

-- A transaction that is older than the triggers can still commit DDL that they never saw.
CREATE OR REPLACE FUNCTION {home}.has_transaction_before(moment timestamptz) RETURNS boolean LANGUAGE plpgsql AS $body$
BEGIN
    PERFORM pg_stat_clear_snapshot();
    RETURN EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
                   AND backend_type = 'client backend' AND xact_start < moment)
        OR EXISTS (SELECT FROM pg_prepared_xacts WHERE database = current_database());
END $body$;

-- Changes whenever something may have happened that no event trigger recorded. First mends the publication.
CREATE OR REPLACE FUNCTION {home}.fingerprint() RETURNS text LANGUAGE plpgsql SET lock_timeout = '2s' AS $body$
DECLARE
    s {home}.settings;
    triggers_now text := {home}.triggers();
    is_sound boolean;
    mark text;
BEGIN
    SELECT * INTO STRICT s FROM {home}.settings;
    SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot AND {sends_generated}
    INTO is_sound FROM pg_publication WHERE oid = s.publication AND pubname = '{home}';
    IF NOT FOUND THEN
        RAISE 'the publication {home} was dropped or renamed' USING ERRCODE = 'undefined_object';
    ELSIF NOT is_sound OR {home}.membership('{home}.control'::regclass) IS NULL THEN
        PERFORM {home}.run($$ALTER PUBLICATION {home} SET ({publication_options})$$) WHERE NOT is_sound;
        PERFORM {home}.unpublish('{home}.control'::regclass);
        PERFORM {home}.run('ALTER PUBLICATION {home} ADD TABLE {home}.control');
        UPDATE {home}.control SET settled = false;
    END IF;
    IF triggers_now IS DISTINCT FROM s.triggers THEN
        UPDATE {home}.settings SET triggers = triggers_now, triggers_seen = clock_timestamp() RETURNING * INTO s;
        -- Short transactions are waited for, which saves a second sweep of everything when they have ended.
        FOR attempt IN 1 .. 20 LOOP
            EXIT WHEN triggers_now IS NULL OR NOT {home}.has_transaction_before(s.triggers_seen);
            PERFORM pg_sleep(0.01);
        END LOOP;
    END IF;
    -- A role that is granted to ours brings its tables within reach.
    mark := concat_ws('/', (SELECT xmin FROM pg_publication WHERE oid = s.publication),
                      (SELECT sum(xmin::text::int8) FROM pg_auth_members), triggers_now);
    IF mark = s.swept THEN
        RETURN mark;
    END IF;
    IF triggers_now IS NOT NULL AND NOT {home}.has_transaction_before(s.triggers_seen) THEN
        RETURN mark;
    END IF;
    RETURN mark || ' ' || {home}.catalog_digest();
END $body$;

-- Revisits the unsettled objects and the suspected tables, or all objects if the fingerprint has changed.
-- Each has a transaction of its own, so that no lock is held for long.
CREATE OR REPLACE PROCEDURE {home}.sweep(suspects oid[], INOUT watched boolean, INOUT blocker text, INOUT warning text)
LANGUAGE plpgsql AS $body$
DECLARE
    mark text := {home}.fingerprint();
    due bigint[];
    everything boolean;
    unrecorded oid[];
    one bigint;
    outcome record;
BEGIN
    watched := {home}.triggers() IS NOT NULL;
    -- An object is its catalog in the high half and its oid in the low half.
    due := ARRAY(SELECT catalog::oid::int8 << 32 | object::int8 FROM {home}.control WHERE NOT settled
                 GROUP BY 1 ORDER BY min(number));
    IF 'pg_class'::regclass::oid::int8 << 32 = ANY (due) THEN
        DELETE FROM {home}.control WHERE object = 0;
        UPDATE {home}.settings SET swept = NULL;
    END IF;
    everything := mark IS DISTINCT FROM (SELECT swept FROM {home}.settings);
    -- EXPLAIN ANALYZE CREATE TABLE AS fires no event trigger, so each table with no record is looked at once.
    unrecorded := ARRAY(SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'm') AND relpersistence <> 't'
                        EXCEPT SELECT object FROM {home}.control WHERE catalog = 'pg_class'::regclass ORDER BY 1);
    IF everything OR suspects <> '{}' THEN
        -- What is gone comes first, as its name may be in use again.
        due := ARRAY(
            SELECT class::int8 << 32 | id::int8 FROM (
                SELECT catalog::oid, object FROM {home}.control WHERE everything OR NOT settled
                UNION SELECT 'pg_class'::regclass, unnest(suspects)
                UNION SELECT 'pg_class'::regclass, prrelid FROM pg_publication_rel
                    WHERE everything AND prpubid = (SELECT publication FROM {home}.settings)
                UNION SELECT tableoid, oid FROM pg_namespace WHERE everything
                UNION SELECT tableoid, oid FROM pg_extension WHERE everything
                UNION SELECT tableoid, oid FROM pg_cast WHERE everything AND oid >= 16384
                UNION SELECT classid, objid FROM pg_depend JOIN pg_namespace n ON (n.tableoid, n.oid) = (refclassid, refobjid)
                    WHERE everything AND objid >= 16384 AND {users_schema}
            ) objects(class, id)
            ORDER BY (pg_identify_object(class, id, 0)).identity IS NOT NULL, id);
    END IF;
    IF NOT everything THEN
        due := due || ARRAY(SELECT 'pg_class'::regclass::oid::int8 << 32 | id::int8
                            FROM (SELECT unnest(unrecorded) EXCEPT SELECT unnest(passed_over) FROM {home}.settings) new(id));
    END IF;
    FOREACH one IN ARRAY due LOOP
        CONTINUE WHEN one & 4294967295 = 0;
        COMMIT;
        outcome := {home}.revisit((one >> 32)::oid, (one & 4294967295)::oid, (one & 4294967295)::oid = ANY (suspects));
        blocker := coalesce(blocker, CASE WHEN outcome.blocking THEN outcome.failure END);
        warning := coalesce(warning, CASE WHEN NOT outcome.blocking THEN outcome.failure END);
    END LOOP;
    IF everything THEN
        UPDATE {home}.settings SET swept = mark;
    END IF;
    UPDATE {home}.settings SET passed_over = unrecorded WHERE passed_over <> unrecorded;
END $body$;
