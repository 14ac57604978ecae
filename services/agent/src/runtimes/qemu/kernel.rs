//! The kernel that machines boot, which is any of a distribution's with its modules, and what it is told and needs.

use std::env;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

const SETTING: &str = "SANDFLEET_QEMU_KERNEL";
/// A checkout's folder for what `scripts/setup.sh` fetches.
const TOOLS: &str = ".tools";
const HEADER_BYTES: u64 = 64 << 10;

/// A machine can be frozen for any time, which must not look like a fault to its kernel.
pub(super) const COMMAND_LINE: &str = "console=ttyS0 loglevel=3 panic=-1 reboot=t nowatchdog no_timer_check \
    tsc=reliable rcupdate.rcu_cpu_stall_suppress=1 rcupdate.rcu_expedited=1 cryptomgr.notests \
    transparent_hugepage=madvise audit=0 apparmor=0 selinux=0";

/// An emulated machine counts the host's cycles, and on a busy host its kernel fails to find their rate. It would then
/// keep time by a slow device that wraps around within seconds, and so lose most of each pause. This blocks for a moment.
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "there is no safe way to read the counter")]
pub(super) fn emulated_clock_option() -> String {
    use std::time::{Duration, Instant};

    const MEASURED_FOR: Duration = Duration::from_millis(50);
    const ATTEMPTS: usize = 10;
    let read = || {
        // SAFETY: every x86-64 has the instruction, which touches no memory.
        let (before, cycles) = (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
        (before.elapsed(), before, cycles)
    };
    // The quickest reading is one that was not interrupted.
    let best = || (0..ATTEMPTS).map(|_| read()).min().unwrap_or_else(read);
    let (_, began, first) = best();
    std::thread::sleep(MEASURED_FOR);
    let (_, ended, last) = best();
    format!("tsc_early_khz={:.0}", last.wrapping_sub(first) as f64 / (ended - began).as_secs_f64() / 1000.0)
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn emulated_clock_option() -> String {
    String::new()
}

/// The machine's memory, of which the sandbox may use `memory_mib`. Each size costs a boot, so there are few.
pub(super) fn ram_mib(memory_mib: u32) -> u32 {
    const KERNEL_MIB: u32 = 96;
    let needed = memory_mib.saturating_add(KERNEL_MIB + memory_mib / 32);
    let step = ((1_u32 << needed.ilog2()) / 8).max(64);
    needed.checked_next_multiple_of(step).unwrap_or(u32::MAX)
}

#[derive(Clone, Debug)]
pub(super) struct Kernel {
    pub image: PathBuf,
    /// As `uname -r` gives it.
    pub release: String,
    /// The folder that has `modules.dep`.
    pub modules: PathBuf,
}

impl Kernel {
    /// The one that the setting names, or else a checkout's, or else the best in `/boot`.
    pub fn find() -> anyhow::Result<Self> {
        if let Some(image) = env::var_os(SETTING).filter(|image| !image.is_empty()) {
            return Self::at(Path::new(&image))
                .with_context(|| format!("{SETTING} names no kernel for machines"));
        }
        let roots = tool_folders().into_iter().map(|tools| tools.join("kernel")).chain(["/".into()]);
        let mut first_error = None;
        for image in roots.flat_map(|root| images_in(&root.join("boot"))) {
            match Self::at(&image) {
                Ok(kernel) => return Ok(kernel),
                Err(error) => drop(first_error.get_or_insert(error)),
            }
        }
        let why = first_error.map_or_else(|| "/boot has none".to_owned(), |error| format!("{error:#}"));
        anyhow::bail!(
            "machines need a kernel, and {why}: install one such as linux-image-cloud-amd64, name one in {SETTING}, \
             or in a checkout run scripts/setup.sh qemu"
        )
    }

    fn at(image: &Path) -> anyhow::Result<Self> {
        let mut header = Vec::new();
        let read = File::open(image).and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut header));
        let image = read
            .and_then(|_| image.canonicalize())
            .with_context(|| format!("cannot read {}", image.display()))?;
        let release =
            release_in(&header).with_context(|| format!("{} is no vmlinuz for x86", image.display()))?;
        let roots = image.ancestors().nth(2).into_iter().chain([Path::new("/")]);
        let places: Vec<_> = roots
            .flat_map(|root| {
                ["lib/modules", "usr/lib/modules"].map(|folder| root.join(folder).join(&release))
            })
            .collect();
        let modules = places.iter().find(|place| place.is_dir());
        let modules = modules.with_context(|| format!("its modules are not in {}", places[0].display()))?;
        ensure!(modules.join("modules.dep").exists(), "{} has no modules.dep: run depmod", modules.display());
        Ok(Self { modules: modules.canonicalize()?, image, release })
    }
}

/// That of the checkout in which this program was built, and any that the search for other tools is pointed at.
fn tool_folders() -> Vec<PathBuf> {
    let own = env::current_exe().unwrap_or_default();
    let nats =
        env::var_os("SANDFLEET_NATS_SERVER").and_then(|path| Some(Path::new(&path).parent()?.to_owned()));
    let path = env::var_os("PATH").unwrap_or_default();
    let named = env::split_paths(&path).chain(nats).filter(|folder| folder.ends_with(TOOLS));
    let owner = |path: &Path| path.metadata().map(|file| file.uid()).ok();
    let built_in = own.ancestors().nth(3).map(|checkout| checkout.join(TOOLS));
    // Above an install in /tmp, anyone could have put one.
    built_in
        .filter(|tools| owner(tools) == Some(0) || owner(tools) == owner(&own))
        .into_iter()
        .chain(named)
        .collect()
}

/// Best first: those made for virtual machines, which boot sooner, and then the latest.
fn images_in(boot: &Path) -> Vec<PathBuf> {
    let names =
        fs::read_dir(boot).into_iter().flatten().flatten().filter_map(|it| it.file_name().into_string().ok());
    let mut names: Vec<_> =
        names.filter(|name| name.starts_with("vmlinuz-") && !name.contains("rescue")).collect();
    names.sort_by_cached_key(|name| {
        let numbers =
            name.split(|letter: char| !letter.is_ascii_digit()).filter_map(|it| it.parse::<u64>().ok());
        (name.contains("-cloud-"), numbers.collect::<Vec<_>>())
    });
    names.into_iter().rev().map(|name| boot.join(name)).collect()
}

/// See "The Linux/x86 Boot Protocol".
fn release_in(header: &[u8]) -> Option<String> {
    header.get(0x202..)?.strip_prefix(b"HdrS")?;
    let start = 0x200 + usize::from(u16::from_le_bytes(*header.get(0x20e..)?.first_chunk()?));
    let release = header.get(start..)?.split(|&byte| byte == b' ' || byte == 0).next()?;
    let is_plain = release.first()?.is_ascii_digit() && !release.contains(&b'/');
    String::from_utf8(release.to_vec()).ok().filter(|_| is_plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_image(root: &Path, release: &str) -> PathBuf {
        let mut image = vec![0; 0x300];
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x20f] = 1;
        image.extend(format!("{release} (someone@somewhere)\0").bytes());
        let path = root.join(format!("boot/vmlinuz-{release}"));
        fs::create_dir_all(root.join("boot")).unwrap();
        fs::write(&path, image).unwrap();
        path
    }

    #[test]
    fn the_latest_kernel_for_clouds_comes_first_and_needs_its_modules() {
        let root = tempfile::tempdir().unwrap();
        let images =
            ["6.1.0-10-cloud-x", "6.1.0-9-cloud-x", "6.12.1-x"].map(|it| write_image(root.path(), it));
        assert_eq!(images_in(&root.path().join("boot")), images);

        let refusal = |image: &Path| format!("{:#}", Kernel::at(image).unwrap_err());
        assert!(refusal(&images[0]).contains("its modules are not in"));
        let modules = root.path().join("usr/lib/modules/6.1.0-10-cloud-x");
        fs::create_dir_all(&modules).unwrap();
        assert!(refusal(&images[0]).contains("run depmod"));
        fs::write(modules.join("modules.dep"), "").unwrap();
        assert_eq!(Kernel::at(&images[0]).unwrap().release, "6.1.0-10-cloud-x");
        assert!(refusal(&modules.join("modules.dep")).contains("is no vmlinuz"));
    }

    #[test]
    fn a_machine_has_room_for_its_kernel_and_one_of_few_sizes() {
        assert_eq!([1, 128, 512, 1024, 16_384].map(ram_mib), [128, 256, 640, 1152, 18_432]);
        assert_eq!(ram_mib(u32::MAX), u32::MAX);
    }
}
