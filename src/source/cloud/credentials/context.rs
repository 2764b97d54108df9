//! What the providers of `reqsign` work with: tailcut's variables, connections and cryptography.
//!
//! Their errors are never shown, because they quote what services and programs have answered.

use std::{collections::HashMap, path::PathBuf, process::Command};

use bytes::Bytes;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Env, Error, FileRead, HttpSend, Result,
    crypto::CryptoProvider,
};
use ring::{digest, hmac, rand::SystemRandom, signature};
use rustls::pki_types::{PrivatePkcs8KeyDer, pem::PemObject};

use super::{
    super::{transport::Transport, variables::Variables},
    program::run,
};
use crate::sys::unblock;

#[derive(Clone, derive_more::Debug)]
#[debug("Machine")]
struct Machine {
    variables: Variables,
    transport: Transport,
}

pub(super) fn context(variables: &Variables, transport: &Transport) -> Context {
    let machine = Machine { variables: variables.clone(), transport: transport.clone() };
    Context::new()
        .with_env(machine.clone())
        .with_file_read(machine.clone())
        .with_http_send(machine.clone())
        .with_command_execute(machine.clone())
        .with_crypto(machine)
}

fn failed(cause: impl ToString) -> Error {
    Error::unexpected(cause.to_string())
}

impl Env for Machine {
    fn var(&self, key: &str) -> Option<String> {
        self.variables.get(key).map(str::to_owned)
    }

    fn vars(&self) -> HashMap<String, String> {
        self.variables.0.clone().into_iter().collect()
    }

    fn home_dir(&self) -> Option<PathBuf> {
        self.variables.get("HOME").map(PathBuf::from)
    }
}

impl FileRead for Machine {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        let owned = path.to_owned();
        let read = unblock(move || std::fs::read(owned)).await.map_err(failed)?;
        read.inspect_err(|cause| self.transport.note_credential_failure(path, cause))
            .map_err(|cause| failed(&cause).with_source(cause))
    }
}

impl HttpSend for Machine {
    async fn http_send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        self.transport.ask_for_credentials(request).await.map_err(failed)
    }
}

impl CommandExecute for Machine {
    async fn command_execute(&self, program: &str, arguments: &[&str]) -> Result<CommandOutput> {
        let (mut command, variables) = (Command::new(program), self.variables.clone());
        command.args(arguments);
        let printed = unblock(move || run(&mut command, &variables)).await.map_err(failed)?;
        let stdout = printed
            .inspect_err(|cause| self.transport.note_credential_failure("its program", cause));
        Ok(CommandOutput { status: 0, stdout: stdout.map_err(failed)?, stderr: Vec::new() })
    }
}

fn sized<const N: usize>(sum: impl AsRef<[u8]>) -> Result<[u8; N]> {
    sum.as_ref().try_into().map_err(failed)
}

impl CryptoProvider for Machine {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    fn rsa_pkcs1v15_sha256_sign(&self, pem: &[u8], message: &[u8]) -> Result<Vec<u8>> {
        let key = PrivatePkcs8KeyDer::from_pem_slice(pem).map_err(failed)?;
        let key = signature::RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).map_err(failed)?;
        let mut signed = vec![0; key.public().modulus_len()];
        key.sign(&signature::RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signed)
            .map_err(failed)?;
        Ok(signed)
    }
}
