//! The ledger on real files, with no writer thread: each test flushes when it means to.

use std::fs;

use jiff::civil::date;
use rusqlite::Connection;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

const ONE: Usage = Usage { requests: 1, prompt_tokens: 10, cached_tokens: 4, output_tokens: 2, cost: 0.1 };

fn open(folder: &TempDir) -> Ledger {
    Ledger::new(folder.path(), 36_500)
}

fn entry(hour: i64, tenant: &str, key: &str) -> Entry {
    Entry { hour, tenant: tenant.into(), key: key.into(), model: "m".into(), pool: "main".into() }
}

fn at(time: &str) -> i64 {
    time.parse::<jiff::Timestamp>().unwrap().as_second()
}

fn rows(ledger: &Ledger, since: &str, until: &str, by: &str) -> Value {
    json!(ledger.report(&Query::parse(since, until, by, "").unwrap()).unwrap())
}

fn requests_on_disk(folder: &TempDir) -> u64 {
    read(folder.path(), &Query::parse("", "", "", "").unwrap()).unwrap().0.total().requests
}

/// A ledger whose file has some dozens of pages.
fn filled(folder: &TempDir) -> Ledger {
    let ledger = open(folder);
    for key in 0..2000 {
        ledger.add(entry(this_hour(), "a", &key.to_string()), ONE);
    }
    ledger.flush();
    ledger
}

#[test]
fn a_report_counts_written_and_unwritten_usage_once_and_leaves_out_its_end() {
    let folder = TempDir::new().unwrap();
    let ledger = open(&folder);
    for hour in ["2026-03-01T23:00Z", "2026-03-02T00:00Z", "2026-03-08T23:00Z", "2026-03-09T00:00Z"] {
        ledger.add(entry(at(hour), "a", "ci"), ONE);
    }
    ledger.flush();
    ledger.add(entry(at("2026-03-02T00:00Z"), "a", "ci"), ONE);
    ledger.add(entry(at("2026-03-05T07:00Z"), "b", "ci"), ONE);
    for _ in 0..2 {
        let expected = json!([
            {"tenant": "a", "requests": 3, "prompt_tokens": 30, "cached_tokens": 12, "output_tokens": 6, "cost": 0.3},
            {"tenant": "b", "requests": 1, "prompt_tokens": 10, "cached_tokens": 4, "output_tokens": 2, "cost": 0.1},
        ]);
        assert_eq!(rows(&ledger, "2026-03-02", "2026-03-09", ""), expected);
        assert_eq!(ledger.spent_since(at("2026-03-02T00:30Z")).unwrap()["a"].tokens(), 48);
        ledger.flush();
    }
    let row = &rows(&ledger, "2026-03-05T09:30:00+02:00", "2026-03-05T07:31", "hour,day,month,pool")[0];
    assert_eq!(
        json!([row["hour"], row["day"], row["month"], row["pool"], row["tenant"]]),
        json!(["2026-03-05T07:00:00Z", "2026-03-05", "2026-03", "main", null])
    );
}

#[test]
fn a_bad_query_says_what_is_wrong() {
    for (since, until, by, complaint) in [
        ("2026-02-30", "", "", "since takes a date"),
        ("", "soon", "", "until takes a date"),
        ("99999999999y", "", "", "since takes a date"),
        ("2026-03-02", "2026-03-02", "", "before until"),
        ("", "", "team", "by takes tenant, key"),
    ] {
        let error = Query::parse(since, until, by, "").unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
    assert!((now() - 7 * DAY - Query::parse("7d", "", "", "").unwrap().since.unwrap()).abs() < HOUR);
}

#[test]
fn periods_follow_the_calendar_with_weeks_from_monday() {
    let (sunday, monday) = (date(2026, 3, 1), date(2026, 3, 2));
    assert_eq!(Period::LastWeek.dates(sunday), (date(2026, 2, 16), date(2026, 2, 23)));
    assert_eq!(Period::LastWeek.dates(monday), (date(2026, 2, 23), monday));
    assert_eq!(Period::LastMonth.dates(date(2026, 1, 31)), (date(2025, 12, 1), date(2026, 1, 1)));
}

#[test]
fn two_writers_of_one_file_add_up() {
    let folder = TempDir::new().unwrap();
    let write = || {
        let ledger = open(&folder);
        for _ in 0..20 {
            ledger.add(entry(this_hour(), "a", "ci"), ONE);
            ledger.flush();
        }
        ledger.id().unwrap()
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(write);
        assert_eq!(write(), other.join().unwrap());
    });
    assert_eq!(requests_on_disk(&folder), 40);
}

#[test]
fn usage_waits_out_a_full_disk() {
    let folder = TempDir::new().unwrap();
    let ledger = filled(&folder);
    let allow_pages = |pages: i64| {
        let database = ledger.database.lock();
        database.as_ref().unwrap().connection().pragma_update(None, "max_page_count", pages).unwrap();
    };
    allow_pages(1);
    for key in 1000..4000 {
        ledger.add(entry(this_hour(), "a", &key.to_string()), ONE);
    }
    ledger.flush();
    assert!(ledger.health().error.unwrap().contains("full"));
    assert_eq!((requests_on_disk(&folder), ledger.spent_since(0).unwrap()["a"].requests), (2000, 5000));
    allow_pages(1 << 20);
    ledger.flush();
    assert_eq!((ledger.health().error, requests_on_disk(&folder)), (None, 5000));
}

#[test]
fn a_file_that_is_damaged_foreign_or_newer_is_left_as_it_is_until_it_is_moved_away() {
    fn run(path: &Path, sql: &str) {
        Connection::open(path).unwrap().execute_batch(sql).unwrap();
    }
    fn edit(path: &Path, change: fn(&mut Vec<u8>)) {
        let mut bytes = fs::read(path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
    let spoil = |harm: fn(&Path), complaint: &str| {
        let folder = TempDir::new().unwrap();
        let path = filled(&folder).path;
        harm(&path);
        let (before, ledger) = (fs::read(&path).unwrap(), open(&folder));
        ledger.add(entry(this_hour(), "a", "ci"), ONE);
        ledger.flush();
        let error = ledger.health().error.unwrap();
        assert!(error.contains(complaint) && ledger.spent_since(0).is_err(), "{error}");
        assert!(fs::read(&path).unwrap() == before, "{complaint}");
        fs::rename(&path, path.with_extension("bad")).unwrap();
        ledger.flush();
        assert_eq!((ledger.health().error, requests_on_disk(&folder)), (None, 1));
    };
    spoil(|path| edit(path, |bytes| bytes.fill(b'x')), "not a database");
    spoil(|path| edit(path, |bytes| bytes.truncate(1)), "not a database");
    spoil(|path| edit(path, |bytes| bytes.truncate(20_000)), "malformed");
    spoil(|path| edit(path, |bytes| bytes[20_480..24_576].fill(0)), "damaged");
    spoil(|path| run(path, "PRAGMA user_version = 99"), "newer release");
    spoil(|path| run(path, "PRAGMA application_id = 0"), "another program");
}

#[test]
fn a_file_that_is_spoilt_or_deleted_while_open_is_noticed() {
    let folder = TempDir::new().unwrap();
    let ledger = filled(&folder);
    fs::write(&ledger.path, [b'x'; 9000]).unwrap();
    ledger.add(entry(this_hour(), "a", "ci"), ONE);
    ledger.flush();
    assert!(ledger.health().error.is_some() && fs::read(&ledger.path).unwrap() == [b'x'; 9000]);
    for _ in 0..2 {
        fs::remove_file(&ledger.path).unwrap();
        ledger.flush();
        assert_eq!(requests_on_disk(&folder), 1);
        ledger.add(entry(this_hour(), "a", "ci"), ONE);
    }
}

#[test]
fn migrations_keep_the_rows_and_a_failed_one_changes_nothing() {
    let mut connection = Connection::open_in_memory().unwrap();
    let steps = ["CREATE TABLE t (a); INSERT INTO t VALUES (7)", "ALTER TABLE t ADD b DEFAULT 1", "nonsense"];
    database::migrate(&mut connection, &steps[..1]).unwrap();
    assert!(database::migrate(&mut connection, &steps).is_err());
    database::migrate(&mut connection, &steps[..2]).unwrap();
    assert_eq!(connection.query_row("SELECT sum(a + b) FROM t", [], |row| row.get(0)), Ok(8));
}

#[test]
fn rows_older_than_the_retention_are_deleted() {
    let folder = TempDir::new().unwrap();
    let ledger = open(&folder);
    for days in [0, 30, 32, 90] {
        ledger.add(entry(this_hour() - days * DAY, "a", "ci"), ONE);
    }
    ledger.flush();
    ledger.set_retention(31);
    for left in [3, 2, 2] {
        ledger.flush();
        assert_eq!(requests_on_disk(&folder), left);
    }
}

#[test]
fn memory_is_bounded_and_gives_up_detail_before_totals() {
    let mut pending = Pending::default();
    for key in 0..pending::MAX_DETAILED_ROWS + 10 {
        pending.add(entry(0, "a", &key.to_string()), ONE);
    }
    assert_eq!(pending.rows.len(), pending::MAX_DETAILED_ROWS + 1);
    for hour in 1..=pending::MAX_ROWS {
        pending.add(entry(hour as i64 * HOUR, "a", "ci"), ONE);
    }
    let kept: u64 = pending.rows.values().map(|usage| usage.requests).sum();
    assert_eq!(pending.rows.len(), pending::MAX_ROWS);
    assert_eq!((kept + pending.lost_requests) as usize, pending::MAX_DETAILED_ROWS + 10 + pending::MAX_ROWS);
}

#[test]
fn an_emptied_file_is_left_alone_and_a_new_one_keeps_the_ledgers_id() {
    let folder = TempDir::new().unwrap();
    let (ledger, path) = (filled(&folder), folder.path().join(database::FILE_NAME));
    let id = ledger.id();
    fs::write(&path, "").unwrap();
    ledger.add(entry(this_hour(), "a", "k"), ONE);
    (0..3).for_each(|_| ledger.flush());
    assert!(ledger.health().error.is_some() && path.metadata().unwrap().len() == 0);
    fs::remove_file(&path).unwrap();
    ledger.flush();
    let on_disk = read(folder.path(), &Query::parse("", "", "", "").unwrap()).unwrap().1;
    assert_eq!((Some(on_disk), requests_on_disk(&folder)), (id, 1));
}
