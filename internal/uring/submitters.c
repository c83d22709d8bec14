#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

static atomic_int taken;
static pthread_key_t place; /* not NULL in a thread that has one */
static bool has_key;

static void give_up(void *unused)
{
	(void)unused;
	taken--;
}

static void make_key(void)
{
	has_key = !pthread_key_create(&place, give_up);
}

bool pl_may_submit(int most)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, make_key);
	if (!has_key)
		return false;
	if (pthread_getspecific(place))
		return true;
	if (taken++ < most && !pthread_setspecific(place, &taken))
		return true;
	taken--;
	return false;
}
