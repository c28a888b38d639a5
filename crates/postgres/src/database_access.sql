-- As `millrace_model::database::Access`.
WITH own AS (SELECT oid, datacl, datdba FROM pg_database WHERE datname = current_database())
SELECT current_user AS own_role, has_database_privilege('public', own.oid, 'CONNECT') AS is_open,
    ARRAY(SELECT json_build_object('name', rolname, 'is_superuser', rolsuper, 'can_log_in', rolcanlogin,
            'can_connect', has_database_privilege(r.oid, own.oid, 'CONNECT'),
            'is_admitted', r.oid IN (SELECT grantee FROM aclexplode(datacl) WHERE privilege_type = 'CONNECT' AND grantee <> datdba),
            'member_of', ARRAY(SELECT DISTINCT pg_get_userbyid(roleid) FROM pg_auth_members WHERE member = r.oid))
        FROM pg_roles r ORDER BY rolname) AS roles,
    ARRAY(SELECT json_build_object('role', pg_get_userbyid(nullif(setrole, 0)), 'is_of_database', setdatabase <> 0, 'name', lower(option_name),
            'value', CASE WHEN option_name !~ '[.]' THEN option_value END, 'digest', encode(sha256(convert_to(option_value, 'UTF8')), 'hex'))
        FROM pg_db_role_setting, pg_options_to_table(setconfig) WHERE setdatabase IN (0, own.oid) ORDER BY setrole, option_name) AS settings
FROM own
