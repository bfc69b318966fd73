use std::time::Duration;

use super::*;

const POOL: &str = "[pools.main]\nreplicas = [\"http://127.0.0.1:8001/v1/\"]\n";

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(text, Path::new("a.toml")).map_err(|error| error.to_string())
}

fn error(more: &str) -> String {
    parse(&format!("{POOL}{more}")).unwrap_err()
}

#[test]
fn an_error_names_the_file_line_and_key_and_what_was_meant() {
    assert_eq!(
        error("max_qeue = 3"),
        "a.toml:3: pools.main.max_qeue: unknown key `max_qeue`; did you mean `max_queue`?"
    );
    assert_eq!(error("\n[tenant.a]"), "a.toml:4: tenant: unknown key `tenant`; did you mean `tenants`?");
    assert_eq!(
        error("engine = 'vlm'"),
        "a.toml:3: pools.main.engine: unknown value `vlm`; did you mean `vllm`?"
    );
    assert_eq!(
        error("[classes.a]\noverflow.pool = 'mian'"),
        "a.toml:4: classes.a.overflow.pool: `mian` is not defined; did you mean `main`?"
    );
    assert!(
        error("[classes.a]\nttft = 2")
            .starts_with("a.toml:4: classes.a.ttft: expected a duration with a unit")
    );
    assert!(error("[tenants.a]\nweight = 2").starts_with("a.toml:3: tenants.a.keys: a tenant needs a key"));
    assert!(
        error("api_key = 'env:HOPWISE_NOT_SET'")
            .ends_with("the environment variable HOPWISE_NOT_SET is not set")
    );
    assert_eq!(error("[models.a.canary]"), "a.toml:3: models.a.canary: missing key `weight`");
    assert_eq!(error("stray"), "a.toml:3: key with no value, expected `=`");
    assert!(error("prefill = [\n1]").starts_with("a.toml:4: pools.main.prefill: "));
    assert!(error("max_queue = ").starts_with("a.toml:3: "));
    assert!(parse(&format!("version = 2\n{POOL}")).unwrap_err().contains("reads version 1"));
    assert!(error("[classes.a]\nttft = '0s'").ends_with("classes.a.ttft: must be above zero"));
    assert!(error("max_queue_size = '1024'").contains("with a unit"));
    assert!(parse("").unwrap_err().contains("no pool"));
}

#[test]
fn errors_and_debug_output_never_repeat_a_secret() {
    for text in [
        "[tenants.a]\nkeys = 'hunter2'",
        "[tenants]\na = 'hunter2'",
        "[tenants.a]\nkeys = ['sha256:hunter2']",
        "[tenants.a]\nkeys = ['hunter2']\n[tenants.b]\nkeys = ['hunter2']",
        "api_key = ['hunter2']",
        "api_key = hunter2",
        "max_queue = 'hunter2'",
        "max_wait = 'hunter2'",
        "provider = 'hunter2'",
        "hunter2",
        "prefill = ['ftp://me:hunter2@host']",
        "prefill = 'http://me:hunter2@host'",
        "[store]\nurl = 'http://me:hunter2@host'",
    ] {
        assert!(!error(text).contains("hunter2"), "{}", error(text));
    }
    let config = parse(&format!(
        "{POOL}api_key = 'hunter2'\nprefill = ['http://me:hunter2@host']\n[tenants.a]\nkeys = ['hunter2']"
    ));
    assert!(!format!("{:?}", config.unwrap()).contains("hunter2"));
}

#[test]
fn an_error_says_what_is_wanted_with_its_range() {
    for (more, expected) in [
        ("bootstrap_port = 70000", "bootstrap_port: expected a whole number from 0 to 65535"),
        ("max_in_flight = 0", "max_in_flight: expected a whole number from 1 to 4294967295"),
        ("max_queue = '5'", "max_queue: expected a whole number from 0 up, not text in quotes"),
        ("models = 'a'", "models: expected a list, in [brackets], not text in quotes"),
        ("engine = 1", "engine: expected a name in quotes"),
    ] {
        assert_eq!(error(more), format!("a.toml:3: pools.main.{expected}"));
    }
}

/// The manual has every key, so this gives each of them a value of every kind.
#[test]
fn no_error_names_a_rust_type() {
    let values =
        "-1|0|1.5|99999999999|99999999999999999999|true|'x'|2027-01-01|[]|[1]|[[1]]|['x']|{}|{ a = 1 }|[{}]";
    let rust = "u8 u16 u32 u64 usize i32 i64 i128 u128 f64 struct enum variant sequence map nonzero tuple field element elements";
    let mut header = "";
    for line in include_str!("../../docs/configuration.md").lines() {
        if line.starts_with('#') {
            header = line.split('`').nth(1).unwrap_or_default();
        }
        let Some((key, _)) = line.strip_prefix("| `").and_then(|row| row.split_once('`')) else { continue };
        for value in values.split('|') {
            let Err(error) = parse(&format!("{header}\n{key} = {value}")) else { continue };
            let mut words = error.split([' ', ',', ':']);
            assert!(!words.any(|word| rust.split(' ').any(|name| name == word)), "{value}: {error}");
        }
    }
}

#[test]
fn a_character_that_does_not_show_is_named_wherever_it_breaks_the_file() {
    let text = format!(
        "{POOL}max_queue = 50 # a comment\nmodels = [\n  'a',\n]\nengine = 'vllm'\n\n[classes.a]\nttft = '2s'\noverflow = {{ pool = 'main' }}\n"
    );
    for (character, name) in
        [('\u{a0}', "non-breaking space"), ('\u{200b}', "zero-width space"), ('”', "curly quote")]
    {
        let broken = |at| parse(&format!("{}{character}{}", &text[..at], &text[at..])).err();
        let unnamed: Vec<_> =
            (0..=text.len()).filter_map(broken).filter(|error| !error.contains(name)).collect();
        assert!(unnamed.is_empty(), "{unnamed:#?}");
    }
    assert!(!error("max_queue = -1 # the team’s").contains("curly"));
    assert!(ReplicaUrl::parse_list("\u{200b}http://a").unwrap_err().contains("zero-width space"));
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let text = format!("{POOL}stall_timeout = '1m 30s'\nmax_queue_size = '2MiB'\n");
    let windows = parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(format!("{windows:?}"), format!("{:?}", parse(&text).unwrap()));
    let pool = &windows.pools["main"];
    assert_eq!((pool.stall_timeout(true).0, pool.max_queue_size.0), (Duration::from_secs(90), 2 << 20));
}

#[test]
fn replica_urls_take_their_usual_forms() {
    let name = |url: &str| url.parse::<ReplicaUrl>().map(|url| url.name());
    for (url, expected) in [
        ("http://Host:1/", "host:1"),
        ("https://me:p%40ss@host/a/v1", "host:443/a"),
        ("dns+http://pods", "pods:80"),
        ("http://[::1]:2/v1/", "[::1]:2"),
    ] {
        assert_eq!(name(url).unwrap(), expected);
    }
    for url in
        ["host:1", "http://host:99999", "http://host:x", "http://host:0", "http://host/?a", "http://:1", ""]
    {
        assert!(name(url).is_err(), "{url}");
    }
    assert_eq!(
        "http://me:p%40ss@host".parse::<ReplicaUrl>().unwrap().authorization.unwrap().expose(),
        "Basic bWU6cEBzcw=="
    );
    assert!(ReplicaUrl::parse_list("# all\r\nhttp://a # one\r\n\r\nb").unwrap_err().starts_with("line 4"));
}

#[test]
fn files_are_read_beside_the_config_and_watched() {
    let folder = tempfile::tempdir().unwrap();
    let [config, keys] = ["a.toml", "keys"].map(|name| folder.path().join(name));
    std::fs::write(&config, format!("{POOL}[tenants.a]\nkeys = ['file:keys']")).unwrap();
    std::fs::write(&keys, "one\r\ntwo\r\n").unwrap();
    let loaded = Config::load(&config).unwrap();
    let digests: Vec<_> = loaded.tenants["a"].known_keys.iter().map(|key| key.digest).collect();
    assert_eq!(digests, [Secret::digest(b"one"), Secret::digest(b"two")]);
    assert_eq!(loaded.files, [keys, config]);
}

#[test]
fn open_ports_are_warned_of_or_refused() {
    let config =
        parse(&format!("server = {{ listen = '0.0.0.0:1', admin_listen = '[::]:2' }}\n{POOL}")).unwrap();
    assert!(config.warnings()[0].contains("there are no tenants"));
    assert!(config.check_admin().unwrap_err().contains("admin_token"));
}

#[test]
fn the_examples_load() {
    let entries = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap();
    let paths = entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|kind| kind == "toml"));
    assert!(paths.filter(|path| !Config::load(path).unwrap().pools.is_empty()).count() >= 3);
}

/// Asks each table for its keys, by giving it one that it does not have.
#[test]
fn the_manual_has_every_key_and_no_other() {
    let manual = include_str!("../../docs/configuration.md");
    let tables = [
        "server",
        "tls",
        "tls.certificates",
        "pools.NAME",
        "pools.NAME.provider",
        "pools.NAME.dcgm",
        "classes.NAME",
        "classes.NAME.overflow",
        "tenants.NAME",
        "tenants.NAME.pinned",
        "tenants.NAME.budget",
        "models.NAME",
        "models.NAME.price",
        "models.NAME.canary",
        "identity",
        "cache",
        "store",
        "kubernetes",
        "tracing",
    ];
    let keys_of = |header: &str| -> Vec<String> {
        let message = toml::from_str::<Config>(&format!("{header}\n0 = 0")).unwrap_err().message().to_owned();
        message.split('`').skip(3).step_by(2).map(str::to_owned).collect()
    };
    for table in tables {
        let is_list = ["certificates", "pinned", "dcgm"].iter().any(|end| table.ends_with(end));
        let header = if is_list { format!("[[{table}]]") } else { format!("[{table}]") };
        let section = manual
            .split("\n#")
            .find(|section| section.lines().next().unwrap().ends_with(&format!(" `{header}`")));
        let rows = section.unwrap_or_else(|| panic!("no section for {header}")).lines();
        let mut listed: Vec<_> = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
        let mut real = keys_of(&header);
        listed.sort_unstable();
        real.sort_unstable();
        assert_eq!(listed, real, "in {header}");
    }
    for key in keys_of("") {
        assert!(
            tables.iter().any(|table| table.starts_with(&key)) || manual.contains(&format!("`{key} = ")),
            "{key}"
        );
    }
}

#[test]
fn a_pattern_that_cannot_work_is_refused() {
    for (table, words) in [
        ("[models.'a-*']", "does nothing"),
        ("[models.'a-*']\nmodel = 'b-*'", "not a pattern"),
        ("[models.'^a-.*$']\nmodel = 'b'", "only a single `*`"),
        ("[tenants.a]\nkeys = ['sk-0123456789abcdef']\nmodels = ['a-?*']", "only a single `*`"),
    ] {
        assert!(error(table).contains(words), "{}", error(table));
    }
}
