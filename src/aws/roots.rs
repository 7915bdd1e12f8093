//! The certificate authorities that are trusted.

use std::io;
use std::path::Path;

use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, pem::PemObject};

/// The system's, and those of `AWS_CA_BUNDLE`.
pub fn load(extra: Option<&Path>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    // A distribution's directory repeats its bundle in hundreds of files, which would take
    // a third of the agent's start to read.
    let bundle =
        openssl_probe::probe().cert_file.filter(|_| std::env::var_os("SSL_CERT_DIR").is_none());
    let system = bundle
        .and_then(|path| read(&path).ok())
        .unwrap_or_else(|| rustls_native_certs::load_native_certs().certs);
    roots.add_parsable_certificates(system);
    let add = |certificate| roots.add(certificate).map_err(io::Error::other);
    if let Some(path) = extra
        && let Err(error) = read(path).and_then(|all| all.into_iter().try_for_each(add))
    {
        tracing::warn!("AWS_CA_BUNDLE={} was ignored: {error}", path.display());
    }
    roots
}

fn read(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(&std::fs::read(path)?)
        .collect::<Result<_, _>>()
        .map_err(io::Error::other)
}
