// SPDX-License-Identifier: Apache-2.0
/*
 * Sharing the faults that Go turns into panics. Go's handler ends the process over one
 * that was sent, or that comes to it on the wrong stack, and calls the handler that
 * it found without that one's mask and flags. So one of ours stands on each side of it.
 */
#include <signal.h>

#include "loader.h"

static struct fault {
	int signal;
	struct sigaction host, go;
} faults[] = { { .signal = SIGSEGV }, { .signal = SIGBUS }, { .signal = SIGFPE } };

#define EACH(f) (struct fault *f = faults; f < faults + sizeof(faults) / sizeof(*faults); f++)

static struct fault *fault_of(int signal)
{
	struct fault *f = faults;

	while (f->signal != signal)
		f++;
	return f;
}

/* Reports whether the signal comes again if its handler returns. */
static bool recurs(int signal, const siginfo_t *info)
{
	return info->si_code > 0 && !(signal == SIGBUS && info->si_code == BUS_MCEERR_AO);
}

/* Does what the kernel would have done with the host's own action. */
static void to_host(int signal, siginfo_t *info, void *context)
{
	struct fault *f = fault_of(signal);
	struct sigaction action = f->host;
	sigset_t before;

	if (action.sa_handler == SIG_IGN && !recurs(signal, info))
		return;
	if (action.sa_handler == SIG_IGN || action.sa_handler == SIG_DFL) {
		sigaction(signal, &(struct sigaction){ .sa_handler = SIG_DFL }, NULL);
		if (!recurs(signal, info))
			raise(signal);
		return;
	}
	if (action.sa_flags & SA_RESETHAND)
		f->host.sa_handler = SIG_DFL;
	if (!(action.sa_flags & SA_NODEFER))
		sigaddset(&action.sa_mask, signal);
	for (int other = 1; other < NSIG; other++)
		if (sigismember(&((ucontext_t *)context)->uc_sigmask, other) == 1)
			sigaddset(&action.sa_mask, other);
	pthread_sigmask(SIG_SETMASK, &action.sa_mask, &before);
	if (action.sa_flags & SA_SIGINFO)
		action.sa_sigaction(signal, info, context);
	else
		action.sa_handler(signal);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Go keeps a fault of its own code, and passes any other to to_host(). */
static void to_either(int signal, siginfo_t *info, void *context)
{
	stack_t stack;

	if (recurs(signal, info) && !sigaltstack(NULL, &stack) && stack.ss_flags & SS_ONSTACK)
		fault_of(signal)->go.sa_sigaction(signal, info, context);
	else
		to_host(signal, info, context);
}

static void install(const struct fault *f, void (*handler)(int, siginfo_t *, void *))
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_ONSTACK | (f->host.sa_flags & SA_RESTART) };

	sigfillset(&action.sa_mask);
	sigaction(f->signal, &action, NULL);
}

void pl_faults_before_go(void)
{
	for EACH(f) {
		sigaction(f->signal, NULL, &f->host);
		install(f, to_host);
	}
}

void pl_faults_after_go(bool started)
{
	for EACH(f) {
		sigaction(f->signal, NULL, &f->go);
		if (started)
			install(f, to_either);
		else
			sigaction(f->signal, &f->host, NULL);
	}
}
