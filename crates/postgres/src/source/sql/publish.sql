-- Keeps one table's replica identity and its place in the publication right. A table is published only while the
-- server would accept an UPDATE of it.

-- Runs a statement that our own event triggers ignore.
CREATE OR REPLACE FUNCTION {home}.run(statement text) RETURNS void LANGUAGE plpgsql AS $body$
BEGIN
    PERFORM set_config('{home}.running', secret, true) FROM {home}.settings;
    EXECUTE statement;
    PERFORM set_config('{home}.running', '', true);
END $body$;

-- Autovacuum gives way only to a session that has waited for deadlock_timeout. No query queues behind this mode.
CREATE OR REPLACE FUNCTION {home}.outwait_vacuum(rel oid) RETURNS void LANGUAGE plpgsql SET lock_timeout = '1200ms' AS $body$
BEGIN
    EXECUTE format('LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', rel::regclass);
END $body$;

-- Whether one of the globs matches one of the tables, as `Glob` does.
CREATE OR REPLACE FUNCTION {home}.matches(globs jsonb, family oid[]) RETURNS boolean LANGUAGE plpgsql STABLE AS $body$
BEGIN
    IF globs IN ('[]', '["*"]') THEN
        RETURN globs <> '[]';
    END IF;
    RETURN EXISTS (
        SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, jsonb_array_elements_text(globs) glob,
            translate(regexp_replace(glob, '[\\%_]', '\\\&', 'g'), '*?', '%_') pattern
        WHERE c.oid = ANY (family)
          AND (c.relname LIKE pattern OR strpos(glob, '.') > 0 AND n.nspname || '.' || c.relname LIKE pattern));
END $body$;

-- NULL if the table is not selected, or else whether its before-images are wanted.
CREATE OR REPLACE FUNCTION {home}.wanted(rel oid) RETURNS boolean LANGUAGE plpgsql STABLE AS $body$
DECLARE
    rules jsonb;
    family oid[];
    images boolean;
BEGIN
    SELECT selection, CASE WHEN relispartition THEN ARRAY(SELECT relid::oid FROM pg_partition_ancestors(rel)) ELSE ARRAY[rel] END
    INTO rules, family FROM pg_class, {home}.settings
    WHERE oid = rel AND relkind = 'r'
      AND (SELECT {users_schema} FROM pg_namespace WHERE oid = relnamespace)
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = rel AND deptype = 'e');
    FOR rule IN 0 .. CASE WHEN FOUND THEN jsonb_array_length(rules) - 1 ELSE -1 END LOOP
        IF {home}.matches(rules -> rule -> 'include', family) AND NOT {home}.matches(rules -> rule -> 'exclude', family) THEN
            images := images IS TRUE OR (rules -> rule -> 'before_images')::boolean;
        END IF;
    END LOOP;
    RETURN images;
END $body$;

-- Whether that replica identity finds a row by columns that are sent.
CREATE OR REPLACE FUNCTION {home}.identifies(rel oid, identity "char", index name) RETURNS boolean
LANGUAGE plpgsql STABLE AS $body$
BEGIN
    RETURN EXISTS (
        SELECT FROM pg_index i
        WHERE indrelid = rel AND indisvalid AND indisunique AND indimmediate AND NOT indisexclusion
          AND indpred IS NULL AND indexprs IS NULL
          AND CASE identity WHEN 'd' THEN indisprimary
                            WHEN 'i' THEN (SELECT relname FROM pg_class WHERE oid = i.indexrelid) = index END
          AND NOT EXISTS (SELECT FROM pg_attribute
                          WHERE attrelid = rel AND attnum = ANY ((i.indkey::int2[])[:i.indnkeyatts - 1])
                            AND (attgenerated <> '' OR NOT attnotnull)));
END $body$;

-- The identity that the table had, if another replication needs it FULL. Reading a table can run its owner's code,
-- so only those of roles that could replicate are read.
CREATE OR REPLACE FUNCTION {home}.claimed_elsewhere(rel oid, OUT identity "char", OUT index name)
LANGUAGE plpgsql SET row_security = on AS $body$
DECLARE
    claims regclass;
BEGIN
    FOR claims IN
        SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_roles r ON r.oid = relowner
        WHERE relname = 'identities' AND relkind = 'r' AND nspname ~ {own_name} AND nspname <> '{home}'
          AND (rolsuper OR rolreplication OR rolname = current_user)
          -- A column of its owner's own type would run that type's cast.
          AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND atttypid >= 16384)
    LOOP
        EXECUTE format('SELECT identity, index FROM ONLY %s WHERE relation = $1', claims) INTO identity, index USING rel;
        EXIT WHEN identity IS NOT NULL;
    END LOOP;
END $body$;

-- Gives up our need for FULL. The last replication to do so puts the old identity back.
CREATE OR REPLACE FUNCTION {home}.release_identity(rel oid) RETURNS void LANGUAGE plpgsql SET lock_timeout = '50ms' AS $body$
DECLARE
    own {home}.identities;
BEGIN
    DELETE FROM {home}.identities WHERE relation = rel RETURNING * INTO own;
    IF FOUND AND (SELECT relreplident = 'f' AND pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = rel)
        AND ({home}.claimed_elsewhere(rel)).identity IS NULL
    THEN
        PERFORM {home}.run(format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', rel::regclass, CASE
            WHEN own.identity = 'n' THEN 'NOTHING'
            WHEN own.identity = 'i' AND EXISTS (
                SELECT FROM pg_index JOIN pg_class c ON c.oid = indexrelid
                WHERE indrelid = rel AND relname = own.index AND indisunique AND indimmediate
                  AND indpred IS NULL AND indexprs IS NULL
                  AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = rel AND NOT attnotnull
                                  AND attnum = ANY ((indkey::int2[])[:indnkeyatts - 1])))
                THEN format('USING INDEX %I', own.index)
            ELSE 'DEFAULT' END));
    END IF;
END $body$;

-- Names the table's present spell in the publication. NULL unless all of its changes are published.
CREATE OR REPLACE FUNCTION {home}.membership(rel oid) RETURNS text LANGUAGE plpgsql STABLE AS $body$
BEGIN
    RETURN (SELECT r.oid || '/' || p.xmin::text FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
            WHERE p.pubname = '{home}' AND r.prrelid = rel AND {unfiltered});
END $body$;

CREATE OR REPLACE FUNCTION {home}.unpublish(rel oid) RETURNS void LANGUAGE plpgsql AS $body$
BEGIN
    IF EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
               WHERE p.pubname = '{home}' AND r.prrelid = rel)
    THEN
        PERFORM {home}.run(format('ALTER PUBLICATION {home} DROP TABLE ONLY %s', rel::regclass));
    END IF;
END $body$;

-- Adds a table to the publication.
CREATE OR REPLACE FUNCTION {home}.enlist(rel oid, is_new boolean, in_sweep boolean) RETURNS void LANGUAGE plpgsql AS $body$
BEGIN
    IF NOT is_new THEN
        IF in_sweep THEN
            PERFORM {home}.outwait_vacuum(rel);
        END IF;
        -- A writer whose transaction spans the ALTER PUBLICATION could be decoded without this table.
        -- Creating the slot waits for all such writers.
        IF EXISTS (SELECT FROM pg_get_replication_slots() WHERE slot_name = '{home}') THEN
            EXECUTE format('LOCK TABLE ONLY %s IN SHARE MODE', rel::regclass);
        END IF;
    END IF;
    EXECUTE format('ALTER PUBLICATION {home} ADD TABLE ONLY %s', rel::regclass);
END $body$;

-- Gives the reason why the table is left unpublished, or NULL. `images` is what `wanted` gave.
CREATE OR REPLACE FUNCTION {home}.publish(rel oid, images boolean, is_new boolean, in_sweep boolean) RETURNS text
LANGUAGE plpgsql AS $body$
DECLARE
    t record;
    own {home}.identities;
    published boolean := CASE WHEN is_new THEN false ELSE {home}.membership(rel) IS NOT NULL END;
    claimed boolean := false;
    needs_full boolean;
    obstacle text;
    virtual CONSTANT text := 'it has a virtual generated column, and PostgreSQL refuses to update such a table if it is '
        'published with REPLICA IDENTITY FULL; give it a primary key and the default identity';
BEGIN
    SELECT relreplident AS identity, relpersistence = 'u' AS unlogged, relowner, pg_has_role(relowner, 'USAGE') AS owned,
        relnamespace, has_schema_privilege(relnamespace, 'USAGE') AS in_reach,
        EXISTS (SELECT FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND attgenerated = 'v') AS has_virtual,
        CASE WHEN relreplident = 'i' THEN (
            SELECT relname FROM pg_index JOIN pg_class x ON x.oid = indexrelid WHERE indrelid = rel AND indisreplident
        ) END AS index
    INTO STRICT t FROM pg_class WHERE oid = rel;

    -- `own` becomes the identity that the table would have without any replication.
    IF t.identity = 'f' THEN
        SELECT * INTO own FROM {home}.identities WHERE relation = rel;
        claimed := FOUND;
        IF NOT claimed THEN
            SELECT rel, coalesce(identity, 'f'), index INTO own FROM {home}.claimed_elsewhere(rel);
        END IF;
    ELSE
        own := (rel, t.identity, t.index);
    END IF;
    needs_full := own.identity <> 'f' AND (images AND NOT t.has_virtual OR NOT {home}.identifies(rel, own.identity, own.index));

    obstacle := CASE
        WHEN images IS NULL THEN 'it is not selected'
        WHEN t.unlogged THEN 'it is unlogged, so PostgreSQL records none of its changes; exclude it, or run ALTER TABLE '
            || rel::regclass || ' SET LOGGED'
        WHEN NOT t.owned AND (NOT published OR needs_full AND t.identity <> 'f' OR NOT has_table_privilege(rel, 'SELECT'))
            THEN format('only its owner can publish it; run GRANT %s TO %I', t.relowner::regrole, current_user)
        WHEN NOT t.in_reach
            THEN format('its schema is closed to us; run GRANT USAGE ON SCHEMA %s TO %I', t.relnamespace::regnamespace, current_user)
        WHEN needs_full AND t.has_virtual THEN virtual
    END;

    IF obstacle IS NULL AND needs_full THEN
        IF NOT claimed OR t.identity <> 'f' THEN
            INSERT INTO {home}.identities VALUES (own.*)
            ON CONFLICT (relation) DO UPDATE SET identity = excluded.identity, index = excluded.index;
        END IF;
        IF t.identity <> 'f' THEN
            IF in_sweep THEN
                PERFORM {home}.outwait_vacuum(rel);
            END IF;
            PERFORM {home}.run(format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', rel::regclass));
        END IF;
    ELSIF NOT is_new THEN
        PERFORM {home}.release_identity(rel);
    END IF;
    IF obstacle IS NULL AND t.has_virtual THEN
        obstacle := (SELECT virtual FROM pg_class WHERE oid = rel AND relreplident = 'f');
    END IF;

    IF NOT is_new AND (obstacle IS NOT NULL OR NOT published) THEN
        PERFORM {home}.unpublish(rel);
    END IF;
    IF obstacle IS NULL AND NOT published THEN
        PERFORM {home}.enlist(rel, is_new, in_sweep);
    END IF;
    RETURN obstacle;
END $body$;
