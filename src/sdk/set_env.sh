# Source this from bash or zsh, as you would CANN's, to build and run on hccl4py's host engine.
if [ -z "${BASH_VERSION-}${ZSH_VERSION-}" ]; then
  echo "set_env.sh needs bash or zsh: other shells do not tell a sourced file where it is" >&2
  return 1
fi
ASCEND_HOME_PATH=$(cd "$(dirname "${BASH_SOURCE:-$0}")" >/dev/null && pwd)
ASCEND_TOOLKIT_HOME=$ASCEND_HOME_PATH
LD_LIBRARY_PATH=$ASCEND_HOME_PATH/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export ASCEND_HOME_PATH ASCEND_TOOLKIT_HOME LD_LIBRARY_PATH
