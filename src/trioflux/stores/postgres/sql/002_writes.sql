-- The write operations. Each takes the JSON object that encoding.py builds, with bytes in base64.
-- Sequential scans are disabled because a plan that is cached while a table is empty would keep one.

CREATE FUNCTION trioflux.get_bytes(object jsonb, key text) RETURNS bytea LANGUAGE sql IMMUTABLE
AS $$ SELECT decode(object ->> key, 'base64') $$;

CREATE FUNCTION trioflux.add_user_bytes(owner bytea, growth bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF growth <> 0 AND owner <> '' THEN
        INSERT INTO trioflux.users AS u VALUES (owner, growth)
        ON CONFLICT (owner_key) DO UPDATE SET quota_bytes = u.quota_bytes + growth;
        DELETE FROM trioflux.users WHERE owner_key = owner AND quota_bytes <= 0;
    END IF;
END $$;

CREATE FUNCTION trioflux.exceeds_user_quota(op jsonb, growth bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN op ->> 'max_user_bytes' IS NOT NULL AND (op ->> 'max_user_bytes')::numeric < growth + coalesce(
        (SELECT quota_bytes FROM trioflux.users WHERE owner_key = trioflux.get_bytes(op, 'owner_key')), 0);
END $$;

CREATE FUNCTION trioflux.append(op jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    target_id bytea := trioflux.get_bytes(op, 'id');
    expected_version bytea := trioflux.get_bytes(op, 'version');
    chunk_first_id bigint := op ->> 'first_id';
    chunk_last_id bigint := op ->> 'last_id';
BEGIN
    UPDATE trioflux.sessions SET last_id = chunk_last_id
    WHERE id = target_id AND version = expected_version AND last_id = chunk_first_id - 1;
    IF FOUND THEN
        INSERT INTO trioflux.chunks
        VALUES (target_id, chunk_first_id, chunk_last_id, trioflux.get_bytes(op, 'data'));
        RETURN true;
    END IF;
    -- A repeat of an append that was applied.
    RETURN EXISTS (
        SELECT FROM trioflux.sessions WHERE id = target_id AND version = expected_version
        AND last_id >= chunk_last_id AND chunk_first_id > coalesce(gap_end, 0));
END $$;

CREATE FUNCTION trioflux.write(op jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    target_id bytea := trioflux.get_bytes(op, 'id');
    new_record jsonb := op -> 'record';
    new_control jsonb := op -> 'control';
    turn jsonb := new_record -> 'turn';
    chunk jsonb := new_record -> 'chunk';
    first_message bigint := new_record ->> 'first_message';
    growth bigint := op ->> 'added_bytes';
    entry jsonb;
    session trioflux.sessions;
BEGIN
    SELECT * INTO session FROM trioflux.sessions WHERE id = target_id;
    IF NOT FOUND THEN
        IF NOT (op ->> 'creates')::boolean THEN
            RETURN 'CONFLICT';
        END IF;
        growth := growth + (op ->> 'record_bytes')::bigint;
    ELSIF coalesce(
        session.version = trioflux.get_bytes(new_record, 'version'),
        session.control_version = trioflux.get_bytes(new_control, 'version')
    ) THEN
        RETURN 'APPLIED';
    ELSIF (op ->> 'creates')::boolean
        OR session.version <> trioflux.get_bytes(new_record, 'expected_version')
        OR session.last_id <> (new_record ->> 'expected_last_id')::bigint
        OR session.control_version <> trioflux.get_bytes(new_control, 'expected_version')
    THEN
        RETURN 'CONFLICT';
    END IF;

    IF turn IS NOT NULL AND NOT EXISTS (
        SELECT FROM trioflux.turns WHERE session_id = target_id AND id = trioflux.get_bytes(turn, 'id')
    ) THEN
        growth := growth + (op ->> 'record_bytes')::bigint;
    END IF;
    growth := growth - (SELECT coalesce(sum(length(data)), 0) FROM trioflux.messages
                        WHERE session_id = target_id AND index >= first_message);
    FOR entry IN SELECT jsonb_array_elements(op -> 'entries') LOOP
        growth := growth - coalesce((SELECT length(data) FROM trioflux.entries
                                     WHERE session_id = target_id AND key = trioflux.get_bytes(entry, 'key')), 0);
    END LOOP;
    session.quota_bytes := coalesce(session.quota_bytes, 0) + growth;
    IF session.quota_bytes > (op ->> 'max_session_bytes')::numeric THEN
        RETURN 'SESSION_QUOTA';
    ELSIF trioflux.exceeds_user_quota(op, growth) THEN
        RETURN 'USER_QUOTA';
    END IF;
    PERFORM trioflux.add_user_bytes(trioflux.get_bytes(op, 'owner_key'), growth);

    IF new_control IS NOT NULL THEN
        session.control_version := trioflux.get_bytes(new_control, 'version');
        session.control := trioflux.get_bytes(new_control, 'json');
        session.queue_node := trioflux.get_bytes(new_control, 'queue_node');
    END IF;
    IF new_record IS NOT NULL THEN
        session.version := trioflux.get_bytes(new_record, 'version');
        session.record := trioflux.get_bytes(new_record, 'json');
        session.running_node := trioflux.get_bytes(new_record, 'running_node');
        session.updated_at := new_record ->> 'updated_at';
        session.last_id := new_record ->> 'last_id';
        session.gap_start := NULL;  -- the record now holds the gap
        DELETE FROM trioflux.messages WHERE session_id = target_id AND index >= first_message;
        INSERT INTO trioflux.messages
        SELECT target_id, first_message + number - 1, decode(data, 'base64')
        FROM jsonb_array_elements_text(new_record -> 'messages') WITH ORDINALITY AS m (data, number);
    END IF;
    INSERT INTO trioflux.sessions VALUES (
        target_id, trioflux.get_bytes(op, 'owner_key'), (op ->> 'created_at')::float8, session.updated_at,
        session.version, session.control_version, session.last_id, session.quota_bytes, session.running_node,
        session.queue_node, NULL, NULL, session.record, session.control)
    ON CONFLICT (id) DO UPDATE SET
        updated_at = session.updated_at, version = session.version, control_version = session.control_version,
        last_id = session.last_id, quota_bytes = session.quota_bytes, running_node = session.running_node,
        queue_node = session.queue_node, gap_start = session.gap_start, record = session.record,
        control = session.control;

    IF turn IS NOT NULL THEN
        INSERT INTO trioflux.turns VALUES (
            target_id, trioflux.get_bytes(turn, 'id'), (turn ->> 'first_id')::bigint,
            (turn ->> 'last_id')::bigint, (turn ->> 'expires_at')::float8, trioflux.get_bytes(turn, 'json'))
        ON CONFLICT (session_id, id) DO UPDATE
        SET last_id = excluded.last_id, expires_at = excluded.expires_at, record = excluded.record;
    END IF;
    IF chunk IS NOT NULL THEN
        INSERT INTO trioflux.chunks VALUES (
            target_id, (chunk ->> 'first_id')::bigint, (chunk ->> 'last_id')::bigint,
            trioflux.get_bytes(chunk, 'data'));
    END IF;
    FOR entry IN SELECT jsonb_array_elements(op -> 'entries') LOOP
        DELETE FROM trioflux.entries WHERE session_id = target_id AND key = trioflux.get_bytes(entry, 'key');
        INSERT INTO trioflux.entries
        SELECT target_id, trioflux.get_bytes(entry, 'key'), trioflux.get_bytes(entry, 'data')
        WHERE entry ->> 'data' IS NOT NULL;
    END LOOP;
    FOR entry IN SELECT jsonb_array_elements(op -> 'files') LOOP
        UPDATE trioflux.files SET expires_at = NULL WHERE id = trioflux.get_bytes(entry, 'id');
        IF FOUND THEN
            INSERT INTO trioflux.file_references VALUES (target_id, trioflux.get_bytes(entry, 'id'))
            ON CONFLICT DO NOTHING;
        END IF;
    END LOOP;
    RETURN 'APPLIED';
END $$;

CREATE FUNCTION trioflux.write_file(op jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    target_id bytea := trioflux.get_bytes(op, 'id');
    part bytea := trioflux.get_bytes(op, 'part');
    part_index bigint := op ->> 'part_index';
    growth bigint := 0;
BEGIN
    IF NOT EXISTS (SELECT FROM trioflux.files WHERE id = target_id) THEN
        growth := op ->> 'record_bytes';
    END IF;
    IF part IS NOT NULL THEN
        growth := growth + length(part) - coalesce(
            (SELECT length(data) FROM trioflux.file_parts WHERE file_id = target_id AND index = part_index), 0);
    END IF;
    IF growth > 0 AND trioflux.exceeds_user_quota(op, growth) THEN
        RETURN 'USER_QUOTA';
    END IF;
    PERFORM trioflux.add_user_bytes(trioflux.get_bytes(op, 'owner_key'), growth);
    INSERT INTO trioflux.files AS f VALUES (
        target_id, trioflux.get_bytes(op, 'owner_key'), growth, (op ->> 'expires_at')::float8,
        trioflux.get_bytes(op, 'json'))
    ON CONFLICT (id) DO UPDATE SET
        quota_bytes = f.quota_bytes + growth, record = excluded.record,
        expires_at = CASE WHEN f.expires_at IS NOT NULL THEN excluded.expires_at END;
    IF part IS NOT NULL THEN
        INSERT INTO trioflux.file_parts VALUES (target_id, part_index, part)
        ON CONFLICT (file_id, index) DO UPDATE SET data = part;
    END IF;
    RETURN 'APPLIED';
END $$;

CREATE FUNCTION trioflux.delete_file(target_id bytea) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM trioflux.add_user_bytes(owner_key, -quota_bytes) FROM trioflux.files WHERE id = target_id;
    DELETE FROM trioflux.file_parts WHERE file_id = target_id;
    DELETE FROM trioflux.file_references WHERE file_id = target_id;
    DELETE FROM trioflux.files WHERE id = target_id;
    RETURN FOUND;
END $$;

CREATE FUNCTION trioflux.delete_session(target_id bytea) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM trioflux.add_user_bytes(owner_key, -quota_bytes) FROM trioflux.sessions WHERE id = target_id;
    PERFORM trioflux.delete_file(file_id) FROM trioflux.file_references own
    WHERE session_id = target_id AND NOT EXISTS (
        SELECT FROM trioflux.file_references WHERE file_id = own.file_id AND session_id <> target_id);
    DELETE FROM trioflux.file_references WHERE session_id = target_id;
    DELETE FROM trioflux.turns WHERE session_id = target_id;
    DELETE FROM trioflux.chunks WHERE session_id = target_id;
    DELETE FROM trioflux.messages WHERE session_id = target_id;
    DELETE FROM trioflux.entries WHERE session_id = target_id;
    DELETE FROM trioflux.sessions WHERE id = target_id;
    RETURN FOUND;
END $$;

CREATE FUNCTION trioflux.delete_expired_files(op jsonb) RETURNS float8 LANGUAGE plpgsql AS $$
BEGIN
    PERFORM trioflux.delete_file(id) FROM (
        SELECT id FROM trioflux.files WHERE expires_at <= (op ->> 'now')::float8
        ORDER BY expires_at LIMIT (op ->> 'count')::integer) expired;
    RETURN (SELECT min(expires_at) FROM trioflux.files);
END $$;

-- With several nodes, frames outlast their expiry by a grace period, within which each node
-- postpones the turns that it reads.
CREATE FUNCTION trioflux.delete_expired_frames(op jsonb) RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    now_seconds float8 := op ->> 'now';
    grace_seconds float8 := 0;
    kept_session_ids bytea[];
    kept_turn_ids bytea[];
    turn record;
BEGIN
    IF (SELECT count(*) FROM trioflux.leases) > 1 THEN
        grace_seconds := op ->> 'grace_seconds';
    END IF;
    SELECT array_agg(decode(pair ->> 0, 'base64')), array_agg(decode(pair ->> 1, 'base64'))
    INTO kept_session_ids, kept_turn_ids FROM jsonb_array_elements(op -> 'keep') pair;
    UPDATE trioflux.turns SET expires_at = now_seconds
    WHERE expires_at < now_seconds AND (session_id, id) IN (SELECT * FROM unnest(kept_session_ids, kept_turn_ids));
    FOR turn IN
        SELECT session_id, id, first_id, last_id FROM trioflux.turns
        WHERE expires_at <= now_seconds - grace_seconds
        AND (session_id, id) NOT IN (SELECT * FROM unnest(kept_session_ids, kept_turn_ids))
        ORDER BY expires_at LIMIT (op ->> 'count')::integer
    LOOP
        DELETE FROM trioflux.chunks
        WHERE session_id = turn.session_id AND last_id BETWEEN turn.first_id AND turn.last_id;
        UPDATE trioflux.turns SET expires_at = NULL WHERE session_id = turn.session_id AND id = turn.id;
    END LOOP;
    RETURN grace_seconds + (
        SELECT min(expires_at) FROM trioflux.turns WHERE expires_at > now_seconds
        OR (expires_at IS NOT NULL AND (session_id, id) NOT IN (SELECT * FROM unnest(kept_session_ids, kept_turn_ids))));
END $$;

-- One statement is one transaction, so a node that is paused holds no lock. The advisory lock
-- prevents deadlocks. Appends share it, since only one node appends to a session.
CREATE FUNCTION trioflux.run_batch(operations jsonb, is_exclusive boolean) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    op jsonb;
    result jsonb;
    results jsonb[] := '{}';
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    IF is_exclusive THEN
        PERFORM pg_advisory_xact_lock(hashtext('trioflux'), 1);
    ELSE
        PERFORM pg_advisory_xact_lock_shared(hashtext('trioflux'), 1);
    END IF;
    FOR op IN SELECT jsonb_array_elements(operations) LOOP
        result := NULL;
        CASE op ->> 'name'
            WHEN 'append' THEN result := to_jsonb(trioflux.append(op));
            WHEN 'notify' THEN
                PERFORM pg_notify(op ->> 'channel', part) FROM jsonb_array_elements_text(op -> 'parts') part;
            WHEN 'write' THEN result := to_jsonb(trioflux.write(op));
            WHEN 'write_file' THEN result := to_jsonb(trioflux.write_file(op));
            WHEN 'delete_session' THEN result := to_jsonb(trioflux.delete_session(trioflux.get_bytes(op, 'id')));
            WHEN 'delete_file' THEN result := to_jsonb(trioflux.delete_file(trioflux.get_bytes(op, 'id')));
            WHEN 'delete_expired_frames' THEN result := to_jsonb(trioflux.delete_expired_frames(op)::text);
            WHEN 'delete_expired_files' THEN result := to_jsonb(trioflux.delete_expired_files(op)::text);
            WHEN 'check_writable' THEN
                PERFORM pg_advisory_xact_lock(hashtext('trioflux'), 2);
                UPDATE trioflux.server SET checked_at = now();
            WHEN 'release_lease' THEN
                PERFORM pg_advisory_xact_lock(hashtext('trioflux'), 2);
                DELETE FROM trioflux.leases WHERE node = trioflux.get_bytes(op, 'node');
        END CASE;
        results := array_append(results, result);
    END LOOP;
    RETURN to_json(results);
END $$;
