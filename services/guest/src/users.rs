//! The sandbox's users. The guest parses their files itself, because an image's libc, if it has one, is not the guest's.

use std::io::Read;
use std::path::{Component, Path, PathBuf};

use rustix::fs::OFlags;
use rustix::process::{DumpableBehavior, Gid, Uid, getegid, geteuid, set_dumpable_behavior};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
use sandfleet_guest_protocol::handover::Setup;
use sandfleet_guest_protocol::{RpcCode, RpcError};

use crate::guard;

const USUAL_NAME: &str = "user";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Whom a call acts for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    workdir: Option<String>,
}

impl User {
    /// An empty path is where commands start. A relative one, or one under `~`, starts from the home.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let path =
            Path::new(if path.is_empty() { self.workdir.as_deref().unwrap_or_default() } else { path });
        let mut resolved = PathBuf::from("/");
        for component in self.home.join(path.strip_prefix("~").unwrap_or(path)).components() {
            match component {
                Component::Normal(name) => resolved.push(name),
                Component::ParentDir => drop(resolved.pop()),
                _ => {}
            }
        }
        resolved
    }
}

/// Whether the guest can act for others than itself.
pub(crate) fn is_root() -> bool {
    geteuid().is_root()
}

/// Runs `work` on this thread with the rights of that user, if this is root.
pub(crate) fn act_as<T>(uid: u32, gid: u32, work: impl FnOnce() -> T) -> std::io::Result<T> {
    let own_gid = getegid();
    if !is_root() || (uid, gid) == (0, own_gid.as_raw()) {
        return Ok(work());
    }
    set_thread_res_gid(None::<Gid>, Gid::from_raw(gid), None::<Gid>)?;
    let outcome = set_thread_res_uid(None::<Uid>, Uid::from_raw(uid), None::<Uid>).map(|()| work());
    set_thread_res_uid(None::<Uid>, Uid::ROOT, None::<Uid>)?;
    set_thread_res_gid(None::<Gid>, own_gid, None::<Gid>)?;
    // A change of user gives the process the system's default.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(outcome?)
}

pub(crate) struct Users {
    default: Option<String>,
    workdir: Option<String>,
}

impl Users {
    pub fn new(setup: &Setup) -> Self {
        Self { default: setup.user.clone().filter(|name| !name.is_empty()), workdir: setup.workdir.clone() }
    }

    /// The files are read each time, since a command may have added a user.
    pub fn find(&self, name: Option<&str>) -> Result<User, RpcError> {
        let accounts = Accounts::read();
        let own = || accounts.numbered(geteuid().as_raw(), getegid().as_raw());
        let refuse = |message: String| RpcError::new(RpcCode::Unauthenticated, message);
        let name = name.filter(|name| !name.is_empty());
        let user = if is_root() {
            match name.or(self.default.as_deref()) {
                None => accounts.find(USUAL_NAME).unwrap_or_else(own),
                Some(name) => accounts.find(name).ok_or_else(|| {
                    refuse(format!("the sandbox has no user {name:?}: use one from its /etc/passwd"))
                })?,
            }
        } else {
            let own = own();
            if let Some(name) = name.filter(|name| accounts.find(name).is_none_or(|user| user.uid != own.uid))
            {
                return Err(refuse(format!(
                    "the sandbox cannot act as {name:?}: its only user is {:?}. For others, start it from an image",
                    own.name
                )));
            }
            own
        };
        Ok(User { workdir: self.workdir.clone(), ..user })
    }
}

/// `/etc/passwd` and `/etc/group`.
pub(crate) struct Accounts {
    passwd: String,
    group: String,
}

/// Each line's name, number and further fields. Lines that are not so are passed over.
fn rows(file: &str) -> impl Iterator<Item = (&str, u32, impl Iterator<Item = &str>)> {
    file.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let mut fields = line.split(':');
        Some((fields.next()?, number(fields.nth(1)?)?, fields))
    })
}

/// To the kernel the largest number means "leave it as it is".
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&number| number != u32::MAX)
}

impl Accounts {
    pub fn read() -> Self {
        let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| {
            let mut bytes = Vec::new();
            let file = guard::open(Path::new(path), OFlags::RDONLY);
            let _ = file.and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Self { passwd, group }
    }

    pub fn user_name(&self, uid: u32) -> String {
        rows(&self.passwd).find(|row| row.1 == uid).map_or_else(|| uid.to_string(), |row| row.0.to_owned())
    }

    pub fn group_name(&self, gid: u32) -> String {
        rows(&self.group).find(|row| row.1 == gid).map_or_else(|| gid.to_string(), |row| row.0.to_owned())
    }

    /// Takes what an image's `USER` may be: a name or a number, and perhaps a group after a colon.
    fn find(&self, text: &str) -> Option<User> {
        let (name, group) = text.split_once(':').unwrap_or((text, ""));
        let user = self.listed(|listed, _| listed == name).or_else(|| {
            let uid = if name == "root" { 0 } else { number(name)? };
            Some(self.numbered(uid, 0))
        })?;
        if group.is_empty() {
            return Some(user);
        }
        let gid = rows(&self.group).find(|row| row.0 == group).map(|row| row.1).or_else(|| number(group))?;
        Some(User { gid, groups: vec![gid], ..user })
    }

    fn numbered(&self, uid: u32, gid: u32) -> User {
        self.listed(|_, listed| listed == uid).unwrap_or_else(|| {
            let name = if uid == 0 { "root".to_owned() } else { uid.to_string() };
            User { name, uid, gid, groups: vec![gid], home: "/".into(), workdir: None }
        })
    }

    fn listed(&self, is_wanted: impl Fn(&str, u32) -> bool) -> Option<User> {
        let (name, uid, mut rest) = rows(&self.passwd).find(|row| is_wanted(row.0, row.1))?;
        let gid = number(rest.next()?)?;
        let further = rows(&self.group).filter_map(|(_, group, mut rest)| {
            (group != gid && rest.next()?.split(',').any(|member| member == name)).then_some(group)
        });
        Some(User {
            name: name.to_owned(),
            uid,
            gid,
            groups: [gid].into_iter().chain(further).collect(),
            home: Path::new("/").join(rest.nth(1).unwrap_or_default()),
            workdir: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts() -> Accounts {
        Accounts {
            passwd: "# ann:x:1:1\nbroken\nann:x:1000:100:Ann:/home/ann:/bin/sh\nnone:x:4294967295:0::/:\n"
                .into(),
            group: "users:x:100:ann\nsudo:x:27:bob,ann\nother:x:28:anna\n".into(),
        }
    }

    #[test]
    fn a_user_is_found_as_an_images_user_is() {
        let ids = |text| accounts().find(text).map(|user| (user.uid, user.gid, user.groups));
        assert_eq!(ids("ann"), Some((1000, 100, vec![100, 27])));
        assert_eq!(ids("1000"), ids("ann"));
        assert_eq!(ids("ann:other"), Some((1000, 28, vec![28])));
        assert_eq!(ids("7:8"), Some((7, 8, vec![8])));
        assert_eq!(ids("root"), Some((0, 0, vec![0])));
        assert_eq!(["bob", "ann:staff", "none", "4294967295"].map(ids), [None, None, None, None]);
    }

    #[test]
    fn paths_start_from_the_home_but_the_empty_one_is_the_workdir() {
        let user = User { workdir: Some("/app".into()), ..accounts().find("ann").unwrap() };
        let resolved = ["", "~", "~/a/", "~a", "./a/../b", "/../etc"].map(|path| user.resolve(path));
        let expected = ["/app", "/home/ann", "/home/ann/a", "/home/ann/~a", "/home/ann/b", "/etc"];
        assert_eq!(resolved, expected.map(PathBuf::from));
    }
}
