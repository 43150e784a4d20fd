<Job Name="hello">
  <Tasks>
    <Task CommandLine="echo hello" />
  </Tasks>
</Job>
