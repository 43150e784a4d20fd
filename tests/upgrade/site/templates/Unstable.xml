<JobTemplate Name="Unstable">
  <TemplateItem PropertyName="ActivationFilters" Default="" ValueRange="unstable" />
</JobTemplate>
