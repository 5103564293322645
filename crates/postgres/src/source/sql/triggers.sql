-- The functions of the event triggers. They run inside the application's DDL, so they look only at what it touched,
-- wait for no lock long enough to deadlock, and never fail: what they cannot do is left to a sweep, as a doubt.
--
-- The parameter {home}.owed lists the tables that the end of the command has to tend. A user who sets it
-- gains nothing, since whatever is listed is described from the catalogs.

CREATE OR REPLACE FUNCTION {home}.is_own_statement() RETURNS boolean LANGUAGE plpgsql STABLE AS $body$
BEGIN
    IF coalesce(current_setting('{home}.running', true), '') = '' THEN
        RETURN false;
    END IF;
    RETURN current_setting('{home}.running') IS NOT DISTINCT FROM (SELECT secret FROM {home}.settings);
END $body$;

CREATE OR REPLACE FUNCTION {home}.owe(class oid, id oid) RETURNS void LANGUAGE plpgsql AS $body$
BEGIN
    PERFORM set_config('{home}.owed', concat(current_setting('{home}.owed', true), class, ':', id, ' '), true)
    WHERE id IS NOT NULL;
END $body$;

CREATE OR REPLACE FUNCTION {home}.try_to_tend(class oid, id oid, occasion text) RETURNS void LANGUAGE plpgsql AS $body$
BEGIN
    PERFORM {home}.tend(class, id, occasion);
EXCEPTION WHEN OTHERS THEN
    PERFORM {home}.doubt(class, id);
END $body$;

-- Even this fails while our schema is being dropped.
CREATE OR REPLACE FUNCTION {home}.doubt_everything() RETURNS void LANGUAGE plpgsql AS $body$
BEGIN
    PERFORM {home}.doubt('pg_class'::regclass, 0);
EXCEPTION WHEN OTHERS THEN
    NULL;
END $body$;

-- The server refuses SET UNLOGGED on a published table, and SET EXPRESSION for a virtual column of one. So the table is
-- withdrawn for the command, whose text alone tells which it is. One that can be published again afterwards is copied.
CREATE OR REPLACE FUNCTION {home}.before_alter() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '50ms' AS $body$
DECLARE
    rel oid;
BEGIN
    IF current_query() !~* $$set\s+(unlogged|expression)$$ OR {home}.is_own_statement() THEN
        RETURN;
    END IF;
    FOR rel IN
        SELECT DISTINCT c.oid
        FROM regexp_matches(current_query(),
                 $$alter\s+table\s+(?:if\s+exists\s+)?(?:only\s+)?((?:"(?:[^"]|"")+"|[^\s";])+)[^;]*\sset\s+(?:unlogged|expression)$$,
                 'gi') m,
             parse_ident(m[1], false) parts
        JOIN pg_class c ON c.relname = parts[cardinality(parts)]::name
        JOIN pg_namespace n ON n.oid = c.relnamespace AND nspname = coalesce(parts[cardinality(parts) - 1], nspname)
        WHERE nspname !~ {own_name} AND pg_has_role(session_user, relowner, 'MEMBER')
          AND {home}.membership(c.oid) IS NOT NULL
    LOOP
        PERFORM {home}.unpublish(rel), {home}.doubt('pg_class'::regclass, rel), {home}.owe('pg_class'::regclass, rel);
    END LOOP;
EXCEPTION WHEN OTHERS THEN
    NULL;
END $body$;

CREATE OR REPLACE FUNCTION {home}.before_rewrite() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $body$
BEGIN
    PERFORM {home}.doubt('pg_class'::regclass, oid, 'ALTER TABLE rewrote its rows')
    FROM pg_class WHERE oid = pg_event_trigger_table_rewrite_oid() AND relpersistence = 'p';
EXCEPTION WHEN OTHERS THEN
    PERFORM {home}.doubt_everything();
END $body$;

CREATE OR REPLACE FUNCTION {home}.after_drop() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
{settings} SET lock_timeout = '50ms' AS $body$
DECLARE
    gone record;
    owner oid;
    relations CONSTANT oid := 'pg_class'::regclass;
BEGIN
    IF {home}.is_own_statement() THEN
        RETURN;
    END IF;
    -- The list starts with what the command named; what stood on that is to be dropped first.
    FOR gone IN
        SELECT * FROM pg_event_trigger_dropped_objects() WITH ORDINALITY WHERE NOT is_temporary ORDER BY ordinality DESC
    LOOP
        IF gone.objsubid > 0 THEN
            PERFORM {home}.owe(relations, gone.objid);
        ELSIF gone.object_type IN ('table constraint', 'default value', 'trigger', 'rule', 'policy', 'publication relation') THEN
            SELECT c.oid INTO owner FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE nspname = gone.address_names[1]::name AND relname = gone.address_names[2]::name;
            IF gone.object_type <> 'publication relation' THEN
                PERFORM {home}.owe(relations, owner);
            ELSIF gone.address_args[1] = '{home}' AND owner IS NOT NULL THEN
                PERFORM {home}.doubt(relations, owner);
            END IF;
        ELSIF gone.object_type = 'domain constraint' THEN
            PERFORM {home}.owe('pg_type'::regclass, to_regtype(gone.address_names[1]));
        ELSIF gone.object_type IN ('index', 'statistics object') THEN
            -- Nothing names its table, but this session has that locked.
            CONTINUE WHEN NOT gone.original AND NOT gone.normal;
            PERFORM {home}.owe(relations, relation)
            FROM (SELECT DISTINCT relation FROM pg_locks WHERE pid = pg_backend_pid() AND relation >= 16384) locked,
                 {home}.latest(relations, relation)
            WHERE description -> 'items' @> jsonb_build_array(jsonb_build_object('name', gone.address_names[2]));
        ELSIF EXISTS (SELECT FROM {home}.latest(gone.classid, gone.objid)) THEN
            PERFORM {home}.try_to_tend(gone.classid, gone.objid, 'changed');
        ELSIF current_setting('transaction_isolation') <> 'read committed' THEN
            PERFORM {home}.doubt(gone.classid, gone.objid);
        END IF;
    END LOOP;
EXCEPTION WHEN OTHERS THEN
    PERFORM {home}.doubt_everything();
END $body$;

CREATE OR REPLACE FUNCTION {home}.tend_touched(owed text) RETURNS void LANGUAGE plpgsql
{settings} SET lock_timeout = '50ms' AS $body$
DECLARE
    command record;
    one record;
    tended bigint[] := '{}';
BEGIN
    FOR command IN
        SELECT classid, objid, command_tag AS tag, array_agg(objid) FILTER (WHERE command_tag = 'CREATE TABLE') OVER () AS created
        FROM pg_event_trigger_ddl_commands()
        WHERE NOT in_extension AND schema_name IS DISTINCT FROM 'pg_temp' AND objid IS NOT NULL
        UNION ALL SELECT split_part(entry, ':', 1)::oid, split_part(entry, ':', 2)::oid, 'DROP', NULL
        FROM unnest(string_to_array(rtrim(owed), ' ')) entry
    LOOP
        -- Nothing mentions a new table yet, and the indexes and constraints that came with it are in its description.
        IF command.tag = 'CREATE TABLE' THEN
            tended := tended || (command.classid::int8 << 32 | command.objid::int8);
            PERFORM {home}.try_to_tend(command.classid, command.objid, 'created');
        END IF;
        CONTINUE WHEN command.objid = ANY (command.created) OR command.created IS NOT NULL AND command.tag = 'CREATE INDEX'
            OR command.tag = 'ALTER SEQUENCE' AND command.classid::int8 << 32 | command.objid::int8 = ANY (tended);
        FOR one IN SELECT * FROM {home}.touched(command.classid, command.objid, command.tag LIKE 'ALTER%') LOOP
            CONTINUE WHEN one.class::int8 << 32 | one.id::int8 = ANY (tended) OR one.id = ANY (command.created);
            tended := tended || (one.class::int8 << 32 | one.id::int8);
            PERFORM {home}.try_to_tend(one.class, one.id, CASE
                WHEN one.id <> command.objid THEN 'changed'
                WHEN command.tag LIKE 'CREATE%' THEN 'created'
                WHEN command.tag LIKE 'REFRESH%' THEN 'refreshed'
                ELSE 'changed' END);
        END LOOP;
    END LOOP;
END $body$;

CREATE OR REPLACE FUNCTION {home}.after_command() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $body$
DECLARE
    owed text := coalesce(current_setting('{home}.owed', true), '');
BEGIN
    IF TG_TAG = 'ALTER PUBLICATION' OR {home}.is_own_statement() THEN
        RETURN;
    END IF;
    IF owed <> '' THEN
        PERFORM set_config('{home}.owed', '', true);
    END IF;
    PERFORM {home}.tend_touched(owed);
EXCEPTION WHEN OTHERS THEN
    PERFORM {home}.doubt_everything();
END $body$;
