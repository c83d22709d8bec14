// SPDX-License-Identifier: GPL-2.0
/* What all pins share: users' quotas, claims on BAR addresses, and the list. */
#include "peerlane.h"

#include <linux/capability.h>
#include <linux/cred.h>
#include <linux/hashtable.h>
#include <linux/moduleparam.h>
#include <linux/pid.h>
#include <linux/user_namespace.h>

static unsigned int quota_mib = 4U << 20;
module_param(quota_mib, uint, 0644);
MODULE_PARM_DESC(quota_mib, "GPU memory that one user may have pinned, in MiB (default: 4 TiB)");

/* Exists while the user has a pin. */
struct pl_user {
	struct hlist_node hashed;
	kuid_t uid;
	u64 used;
};

/*
 * Guards all below. Never held across a provider's call, a drain, a user copy,
 * or an allocation that is charged to a cgroup, which may put its task to sleep.
 */
static DEFINE_MUTEX(registry_lock);
static DEFINE_HASHTABLE(users, 6);
static struct rb_root_cached claims = RB_ROOT_CACHED;
static LIST_HEAD(pins);
static u64 last_id;

static u64 quota(void)
{
	return (u64)READ_ONCE(quota_mib) << 20;
}

/*
 * Whose quota the caller uses. The maker of a user namespace can take any ID
 * that it maps, and so pays for them all. Root's namespaces hold other people.
 */
static kuid_t payer(void)
{
	kuid_t uid = current_uid();
	struct user_namespace *ns;

	for (ns = current_user_ns(); ns; ns = ns->parent)
		if (!uid_eq(ns->owner, GLOBAL_ROOT_UID))
			uid = ns->owner;
	return uid;
}

static struct pl_user *lookup_user(kuid_t uid)
{
	struct pl_user *user;

	hash_for_each_possible(users, user, hashed, __kuid_val(uid))
		if (uid_eq(user->uid, uid))
			return user;
	return NULL;
}

static int charge_locked(struct pl_pin *pin, kuid_t uid)
{
	struct pl_user *user = lookup_user(uid);
	u64 limit = quota();

	if (pin->length > limit || (user && user->used > limit - pin->length))
		return -EDQUOT;
	if (!user) {
		user = kzalloc(sizeof(*user), GFP_KERNEL);
		if (!user)
			return -ENOMEM;
		user->uid = uid;
		hash_add(users, &user->hashed, __kuid_val(uid));
	}
	user->used += pin->length;
	pin->user = user;
	return 0;
}

/* Counts the pin against the caller's quota until pl_registry_remove. */
int pl_registry_charge(struct pl_pin *pin)
{
	int err;

	mutex_lock(&registry_lock);
	err = charge_locked(pin, payer());
	mutex_unlock(&registry_lock);
	return err;
}

void pl_registry_usage(struct peerlane_info *info)
{
	struct pl_user *user;

	mutex_lock(&registry_lock);
	user = lookup_user(payer());
	info->used = user ? user->used : 0;
	mutex_unlock(&registry_lock);
	info->quota = quota();
}

/* EAGAIN only if waiting would help, that is, if all that overlaps is draining. */
static int find_overlap(const struct pl_extent *extent)
{
	unsigned long start = extent->bar.start, last = extent->bar.last;
	struct interval_tree_node *node;
	int err = 0;

	for (node = interval_tree_iter_first(&claims, start, last); node;
	     node = interval_tree_iter_next(node, start, last)) {
		struct pl_pin *holder = container_of(node, struct pl_extent, bar)->pin;

		if (holder == extent->pin)
			return -EPROTO;
		if (!READ_ONCE(holder->draining))
			return -EBUSY;
		err = -EAGAIN;
		cond_resched();
	}
	return err;
}

static void remove_claims(struct pl_pin *pin, size_t count)
{
	while (count--) {
		interval_tree_remove(&pin->extents[count].bar, &claims);
		cond_resched();
	}
}

/*
 * Makes the pin the only one at its BAR addresses. NVIDIA's driver gives two
 * pins of the same memory the same addresses, and a reference to a page could
 * then be either's.
 */
int pl_registry_claim(struct pl_pin *pin)
{
	size_t count;
	int err = 0;

	mutex_lock(&registry_lock);
	for (count = 0; count < pin->nr_extents && (!err || err == -EAGAIN); count++) {
		err = find_overlap(&pin->extents[count]) ?: err;
		interval_tree_insert(&pin->extents[count].bar, &claims);
		cond_resched();
	}
	if (err)
		remove_claims(pin, count);
	pin->claimed = !err;
	mutex_unlock(&registry_lock);
	return err;
}

void pl_registry_unclaim(struct pl_pin *pin)
{
	mutex_lock(&registry_lock);
	if (pin->claimed)
		remove_claims(pin, pin->nr_extents);
	pin->claimed = false;
	mutex_unlock(&registry_lock);
}

/* Shows a finished pin to LIST, as the calling process's. */
void pl_registry_publish(struct pl_pin *pin)
{
	pin->uid = current_uid();
	pin->owner = get_task_pid(current, PIDTYPE_TGID);
	get_task_comm(pin->info.command, current->group_leader);
	pin->info.length = pin->length;
	pin->info.window_bytes = pin->nr_blocks * PEERLANE_BLOCK_SIZE;
	pin->info.gpu.domain = pci_domain_nr(pin->gpu->bus);
	pin->info.gpu.bus = pin->gpu->bus->number;
	pin->info.gpu.devfn = pin->gpu->devfn;

	mutex_lock(&registry_lock);
	pin->info.id = ++last_id;
	list_add_tail(&pin->listed, &pins);
	mutex_unlock(&registry_lock);
}

/* Undoes pl_registry_charge and pl_registry_publish, in one step for observers. */
void pl_registry_remove(struct pl_pin *pin)
{
	struct pl_user *user = pin->user;

	mutex_lock(&registry_lock);
	list_del(&pin->listed);
	if (user) {
		user->used -= pin->length;
		if (!user->used) {
			hash_del(&user->hashed);
			kfree(user);
		}
	}
	mutex_unlock(&registry_lock);
	put_pid(pin->owner);
}

static void describe(const struct pl_pin *pin, struct peerlane_pin_info *info)
{
	*info = pin->info;
	info->uid = from_kuid_munged(current_user_ns(), pin->uid);
	info->state = READ_ONCE(pin->draining) ? PEERLANE_STATE_DRAINING : PEERLANE_STATE_LIVE;
	if (pid_has_task(pin->owner, PIDTYPE_TGID))
		info->pid = pid_vnr(pin->owner);
}

/* Counts the pins that the caller may see, and describes as many as there is room for. */
static size_t take_snapshot(struct peerlane_pin_info *snapshot, size_t room)
{
	bool all = ns_capable_noaudit(&init_user_ns, CAP_SYS_ADMIN);
	kuid_t uid = current_uid();
	struct pl_pin *pin;
	size_t count = 0;

	mutex_lock(&registry_lock);
	list_for_each_entry(pin, &pins, listed) {
		cond_resched();
		if (!all && !uid_eq(pin->uid, uid) && !uid_eq(pin->user->uid, uid))
			continue;
		if (count < room)
			describe(pin, &snapshot[count]);
		count++;
	}
	mutex_unlock(&registry_lock);
	return count;
}

int pl_registry_list(struct peerlane_list *args)
{
	struct peerlane_pin_info *snapshot = NULL;
	size_t room = 0, wanted, count, i;
	int err = 0;

	if (args->flags || args->reserved0 || pl_reserved_used(args))
		return -EINVAL;

	for (;;) {
		count = take_snapshot(snapshot, room);
		wanted = min_t(size_t, count, args->array.capacity);
		if (wanted <= room)
			break;
		/* Doubled, so that this ends even while pins are being added. */
		room = min_t(size_t, 2 * wanted, args->array.capacity);
		kvfree(snapshot);
		snapshot = kvcalloc(room, sizeof(*snapshot), PL_GFP);
		if (!snapshot)
			return -ENOMEM;
	}

	args->array.count = 0;
	for (i = 0; i < wanted && !err; i++)
		err = pl_array_append(&args->array, &snapshot[i], sizeof(*snapshot));
	args->array.count = count;
	kvfree(snapshot);
	return err;
}
