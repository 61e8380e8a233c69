-- Leases run on the server's clock, so the nodes' clocks need not agree.

-- Returns the leases that had not expired before this renewal.
CREATE FUNCTION trioflux.renew_lease(caller bytea, lease_seconds float8, caller_was_running boolean)
RETURNS TABLE (live_node bytea, remaining_seconds float8) LANGUAGE plpgsql AS $$
DECLARE
    duration interval := make_interval(secs => lease_seconds);
    renewal_time timestamptz;
    outage interval;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('trioflux'), 2);
    renewal_time := clock_timestamp();
    -- If no lease was renewed for half its duration while the caller was running, the server was
    -- unavailable or its clock changed. Every lease is extended by that interval.
    SELECT renewal_time - renewed_at INTO outage FROM trioflux.server;
    IF caller_was_running AND (outage > duration / 2 OR outage < interval '0') THEN
        UPDATE trioflux.leases SET expires_at = expires_at + outage;
    END IF;
    DELETE FROM trioflux.leases WHERE expires_at <= renewal_time;
    RETURN QUERY SELECT node, extract(epoch FROM expires_at - renewal_time)::float8 FROM trioflux.leases;
    INSERT INTO trioflux.leases VALUES (caller, renewal_time + duration)
    ON CONFLICT (node) DO UPDATE SET expires_at = excluded.expires_at;
    UPDATE trioflux.server SET renewed_at = renewal_time;
END $$;

-- A promoted replica or a point-in-time recovery starts a new timeline, and may have lost writes.
-- Then every lease ends, and every session skips past each frame id that it can have issued. The
-- new id comes from the clock, so it is unused even if an earlier skip was lost as well.
CREATE FUNCTION trioflux.detect_failover() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    current_timeline text := left(pg_walfile_name(pg_current_wal_lsn()), 8);
    now_microseconds bigint := extract(epoch FROM clock_timestamp()) * 1000000;
BEGIN
    IF (SELECT timeline FROM trioflux.server) = current_timeline THEN
        RETURN;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('trioflux'), 1), pg_advisory_xact_lock(hashtext('trioflux'), 2);
    IF (SELECT timeline FROM trioflux.server) <> current_timeline THEN
        DELETE FROM trioflux.leases;
        UPDATE trioflux.sessions SET
            gap_start = coalesce(gap_start, last_id + 1),
            gap_end = greatest(now_microseconds, last_id + 1000000),
            last_id = greatest(now_microseconds, last_id + 1000000);
    END IF;
    UPDATE trioflux.server SET timeline = current_timeline;
END $$;
