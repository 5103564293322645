-- Whether the object $1 of {class}, which is in the schema {schema}, is the user's own.
($1 >= 16384 OR $1 = 2200)
AND (SELECT {users_schema} FROM pg_namespace WHERE oid = {schema}) IS NOT FALSE
AND NOT EXISTS (SELECT FROM pg_depend
                WHERE classid = '{class}'::regclass AND objid = $1 AND objsubid = 0 AND deptype IN ('i', 'e'))
