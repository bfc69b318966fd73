//! `hopwise certs`: a private CA, and a server and a client certificate from it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use anstream::println;
use anyhow::{Context, ensure};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write to
    #[arg(default_value = "certs")]
    folder: PathBuf,
    /// The names and addresses that the server certificate is valid for
    #[arg(long = "name", default_values = ["localhost", "127.0.0.1", "::1"])]
    names: Vec<String>,
    /// Replace certificates that are already there
    #[arg(long)]
    force: bool,
}

const DAY: Duration = Duration::from_secs(86_400);

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed()?;
    let named = |names: &[String], common: &str| {
        let mut params = CertificateParams::new(names)?;
        // Some systems refuse a certificate that lives much longer. The day before allows for a slow clock.
        params.not_before = now - DAY;
        params.not_after = now + 365 * DAY;
        params.distinguished_name.push(DnType::CommonName, format!("hopwise development {common}"));
        anyhow::Ok((params, KeyPair::generate()?))
    };
    let (mut authority, authority_key) = named(&[], "CA")?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let mut files = vec![("ca.pem".to_owned(), authority.self_signed(&authority_key)?.pem())];
    // The CA's key is never written, so trusting this CA trusts nothing but these two.
    let issuer = Issuer::new(authority, authority_key);
    for (role, names, purpose) in [("server", &args.names[..], ServerAuth), ("client", &[], ClientAuth)] {
        let (mut params, key) = named(names, role)?;
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        files.push((format!("{role}.pem"), params.signed_by(&key, &issuer)?.pem()));
        files.push((format!("{role}-key.pem"), key.serialize_pem()));
    }
    let taken = files.iter().any(|(name, _)| args.folder.join(name).exists());
    ensure!(
        args.force || !taken,
        "{} already has certificates; --force replaces them",
        args.folder.display()
    );
    std::fs::create_dir_all(&args.folder)
        .with_context(|| format!("cannot make {}", args.folder.display()))?;
    for (name, text) in files {
        let (path, mode) = (args.folder.join(&name), if name.ends_with("-key.pem") { 0o600 } else { 0o644 });
        // A file that is written over would keep its mode.
        let _ = std::fs::remove_file(&path);
        let file = File::options().write(true).create_new(true).mode(mode).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?;
        println!("{}", path.display());
    }
    Ok(ExitCode::SUCCESS)
}
