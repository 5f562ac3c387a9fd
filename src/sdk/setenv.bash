# The other name under which Huawei's scripts look for set_env.sh.
. "$(dirname "${BASH_SOURCE:-$0}")/../set_env.sh"
